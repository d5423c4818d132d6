// With a thread for each row, a sum along rows has each load of a warp touch 32
// cache lines. The backward pass begins with such a sum over dO and O.

#include "attn/Passes.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Lowering/Loops/LinalgTasks.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_SPREADROWSUMSPASS
#include "attn/Passes.h.inc"

namespace {

/// The threads that share a row.
constexpr int lanes = 16;

class RowSum : LinalgLoops {
public:
  using LinalgLoops::LinalgLoops;

  static bool matches(linalg::LinalgOp op);
  void emit();
};

bool RowSum::matches(linalg::LinalgOp op) {
  if (!op.hasPureBufferSemantics() || op.getNumDpsInits() != 1 ||
      op.getNumDpsInputs() == 0 || op.getNumReductionLoops() != 1)
    return false;
  Value sum = op.getRegionOutputArgs().front();
  auto add = op.getBlock()->back().getOperand(0).getDefiningOp<arith::AddFOp>();
  if (!add || !sum.getType().isF32() || !sum.hasOneUse() || !add->hasOneUse() ||
      *sum.user_begin() != add)
    return false;
  SmallVector<unsigned> loop;
  op.getReductionDims(loop);
  int64_t length = op.getStaticLoopRanges()[loop.front()];
  auto runsAlongRows = [&](OpOperand *input) {
    AffineMap map = op.getMatchingIndexingMap(input);
    return !map.isFunctionOfDim(loop.front()) ||
           map.getResults().back().isFunctionOfDim(loop.front());
  };
  return (ShapedType::isDynamic(length) || length >= 2 * lanes) &&
         llvm::all_of(op.getDpsInputOperands(), runsAlongRows);
}

void RowSum::emit() {
  // Shuffles need whole warps, so the last row may be summed twice.
  Expr rows = countPoints(parallels), length = sizes[reductions.front()];
  Expr task =
      enterTasks(ceilDiv(rows * lanes, nvgpu::warpSize) * nvgpu::warpSize);
  Expr row = task / lanes, lane = task % lanes;
  setPoint(parallels, min(row, rows - 1));
  Exprs part = {f32Constant(b, 0)};
  forLoop(b, lane, length, lanes, part, [&](Expr column) {
    point[reductions.front()] = column;
    evaluate(part);
  });
  Expr sum = part.front();
  for (int distance = 1; distance < lanes; distance *= 2)
    sum = sum + nvgpu::shuffleXor(sum, distance);
  Expr isFirst = equal(lane, 0);
  ifThen(isFirst & (row < rows), {},
         [&] { storeOutputs({loadOutputs().front() + sum}); });
}

struct SpreadRowSums : impl::SpreadRowSumsPassBase<SpreadRowSums> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (linalg::LinalgOp op :
           llvm::filter_to_vector(findHostOps(function), RowSum::matches)) {
        Builder b(op.getLoc(), op);
        RowSum(b, op).emit();
        op->erase();
      }
  }
};

} // namespace
} // namespace attn
