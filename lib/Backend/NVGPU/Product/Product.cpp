// Chooses the kernels of an attn.product.

#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Backend/NVGPU/Product/Grid.h"
#include "lib/Backend/NVGPU/Product/ProductKernels.h"

#include <list>

using namespace mlir;

namespace attn::nvgpu {

/// Up to this many rows, reading the weights takes longer than the arithmetic.
static constexpr int fewRows = 64;

static LogicalResult check(ProductOp op) {
  Type type = getElementTypeOrSelf(op.getInput());
  if (op.getPacked() ||
      !llvm::all_of(llvm::seq(op.countMatrices()), [&](unsigned factor) {
        auto buffer = dyn_cast<MemRefType>(op->getOperand(factor).getType());
        return buffer && (op.getLoad(factor) || buffer.isLastDimUnitStride()) &&
               buffer.getElementType() == type;
      }))
    return op.emitOpError(
        "needs factors of one type, as attn-align-operands gives them");
  if (op.getTransposeInput())
    return op.emitOpError("cannot transpose its input on a GPU");
  for (unsigned output : llvm::seq(op.getOutputs().size()))
    if (!canRotate(op.getHeadWidth(output)))
      return op.emitOpError("has heads that are too wide to rotate on a GPU");
  return success();
}

LogicalResult emitProductKernels(ProductOp op, const Chip &chip,
                                 SymbolTable &kernels) {
  if (failed(check(op)))
    return failure();
  Builder b(op.getLoc(), op);
  // With static sizes, only one of the two is emitted.
  std::list<std::pair<KernelBuilder, StringRef>> launches;
  auto addKernel = [&](StringRef kind) -> KernelBuilder & {
    return launches.emplace_back(KernelBuilder(b, kernels), kind).first;
  };
  ifThen(
      ProductRows(b, op).rows <= fewRows, {},
      [&] {
        if (suitsStreaming(op))
          launchStreamingProduct(addKernel("product_few"), op);
        else
          launchMmaProduct(addKernel("product_few"), op, chip, /*isFew=*/true);
      },
      [&] {
        if (suitsWgmma(op, chip))
          launchWgmmaProduct(addKernel("product"), op, chip);
        else
          launchMmaProduct(addKernel("product"), op, chip, /*isFew=*/false);
      });
  op.erase();
  for (auto &[kernel, kind] : launches)
    kernel.outline(kind, /*usesTensorCores=*/true);
  return success();
}

} // namespace attn::nvgpu
