#include "lib/Backend/CPU/Attention/KeyStreams.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn::cpu {

constexpr int64_t oneSlot = int64_t{1} << 32;

static int64_t bytesOf(const Matrix &matrix) {
  return matrix.elementType.getIntOrFloatBitWidth() / 8;
}

void forEachKeyRow(const Task &task, const Keys &keys, int64_t slots,
                   function_ref<void(Expr, Expr, Expr)> visit) {
  const Operands &operands = task.operands;
  Expr slot = indexConstant(task.b, 0);
  auto locateRun = [&] {
    Expr key = keys.at(slot), left = keys.count - slot;
    Expr count = min(operands.evenlySpacedKeys(key).toIndex(), left);
    Expr keyRow = operands.keyOffset(key), valueRow = operands.valueOffset(key);
    Expr keyStride = select(left > 0, operands.key.rowStride(), 0);
    Expr valueStride = select(left > 0, operands.value.rowStride(), 0);
    Expr end = select(left > 0, slot + max(count, 1), slots);
    forLoop(task.b, slot, end, 1, {keyRow, valueRow}, [&](Expr i) {
      visit(i, keyRow, valueRow);
      keyRow = keyRow + keyStride;
      valueRow = valueRow + valueStride;
    });
    slot = end;
  };
  whileLoop(task.b, slot, [&] { return slot < slots; }, locateRun);
}

KeyStreams::KeyStreams(const Task &task)
    : slots(llvm::alignTo(task.schedule.getKeyTile(), task.simd.lanes)),
      task(task),
      addresses(Buffer::scratch(task.b, task.b.getI64Type(), {slots, 2})) {}

// With addresses in place of offsets, a round takes half the instructions.
void KeyStreams::aimAt(const Keys &next) const {
  Builder &b = task.b;
  auto addressIn = [&](const Matrix &matrix, Expr row) {
    Expr base(b, memref::ExtractAlignedPointerAsIndexOp::create(
                     b, matrix.flat.memref.value()));
    return (base + row * bytesOf(matrix)).toI64();
  };
  forEachKeyRow(task, next, slots, [&](Expr slot, Expr keyRow, Expr valueRow) {
    addresses.store(addressIn(task.key, keyRow), {slot, 0});
    addresses.store(addressIn(task.value, valueRow), {slot, 1});
  });
}

Expr KeyStreams::lineStep() const {
  constexpr int64_t line = cacheLineBits / 8;
  Expr bytes = max(task.key.width, task.value.width) * bytesOf(task.key);
  return oneSlot * line / max(bytes, line);
}

void KeyStreams::prefetch(Expr position, int64_t stream) const {
  Builder &b = task.b;
  int64_t isValue = stream % 2, half = stream / 2 * (slots / 2);
  if (isValue && !task.readsValues)
    return;
  const Matrix &matrix = isValue ? task.value : task.key;
  Expr row = addresses.load({(position >> 32) + half, isValue});
  Expr byte =
      (position & (oneSlot - 1)) * (matrix.width * bytesOf(matrix)) >> 32;
  Value pointer =
      LLVM::IntToPtrOp::create(b, LLVM::LLVMPointerType::get(b.getContext()),
                               (row + byte.toI64()).value());
  LLVM::Prefetch::create(b, pointer, /*rw=*/0, /*hint=*/2, /*cache=*/1);
}

void KeyStreams::prefetchBetween(Expr from, Expr to) const {
  // LLVM would unroll a counted loop, which mostly has one or two rounds.
  whileLoop(
      task.b, from, [&] { return from < to; },
      [&] {
        for (int64_t stream : llvm::seq(count))
          prefetch(from, stream);
        from = from + lineStep();
      });
}

} // namespace attn::cpu
