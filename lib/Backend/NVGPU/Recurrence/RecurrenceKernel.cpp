// Which recurrences a block can take, and the launch of one.

#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Backend/NVGPU/Recurrence/ChunkMemory.h"
#include "lib/Backend/NVGPU/Recurrence/Forms.h"
#include "lib/Backend/NVGPU/Resources.h"

using namespace mlir;

namespace attn::nvgpu {

static bool fits(const RecurrenceKind &kind, const Chip &chip) {
  return isSupportedWidth(kind.keyWidth) && isSupportedWidth(kind.valueWidth) &&
         ChunkMemory(kind).fits(chip.sharedBytes);
}

/// Whole rows come first, since a norm can then join the kernel; but not if
/// their state leaves a thread too few registers, and a slice's would not.
std::optional<ChunkShape> chooseChunks(const RecurrenceKind &kind,
                                       const Chip &chip) {
  RecurrenceKind slice = kind;
  int64_t widest = kind.keyWidth > 64 ? maxWidth / 2 : maxWidth;
  for (slice.valueWidth = std::min(kind.valueWidth, widest);
       slice.valueWidth > 0; --slice.valueWidth)
    if (kind.valueWidth % slice.valueWidth == 0 && fits(slice, chip))
      return ChunkShape{chunkTokens, kind.valueWidth / slice.valueWidth};
  return std::nullopt;
}

LogicalResult emitChunksKernel(KernelBuilder &kernel, ChunksOp op,
                               const Chip &chip) {
  bool isRecurrent = op.isRecurrent();
  if (!fits(op.getKind(), chip))
    return op.emitOpError() << "has a state too large for " << chip.name;
  if ((!isRecurrent && op.getChunk() != chunkTokens) ||
      op.getEvery() % chunkTokens != 0)
    return op.emitOpError()
           << "needs chunks of " << chunkTokens << " positions on a GPU";

  ChunkMemory memory(op.getKind());
  if (int threads = countOneTokenThreads(op.getKind()); isRecurrent)
    kernel.beginLaunch(kernel.tasks, threads, 4 * threads);
  else
    kernel.beginLaunch(kernel.tasks, memory.threads(), memory.bytes);
  kernel.emitTask(kernel.block());
  ChunksOp copy = *kernel.b.getBlock()->getOps<ChunksOp>().begin();
  (isRecurrent ? emitOneToken : emitChunkLoop)(kernel.b, copy);
  copy.erase();
  // Left to itself, ptxas would spill a large state to fit more blocks.
  kernel.outline(isRecurrent ? "recurrent" : "chunks",
                 op.getKind().keyWidth * op.getKind().valueWidth >= 128 * 128);
  return success();
}

} // namespace attn::nvgpu
