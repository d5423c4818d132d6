// Writes an attn.require for each constraint on sizes that types leave open,
// and then the checks of data.

#include "dialect/GradientOps.h"
#include "dialect/Shapes.h"
#include "lib/Checks/CheckData.h"
#include "lib/Checks/Hazards.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Target/Backend.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

#include <fmt/format.h>

namespace attn {
#define GEN_PASS_DEF_CHECKSHAPESPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static std::string describeSource(Extent extent) {
  extent = traceBack(extent);
  return fmt::format("dimension {} of {}", extent.dimension,
                     describe(extent.tensor));
}

namespace {

/// Our ops have a ShapeRule. This knows the rules of upstream's.
class Checker : SizeChecks {
public:
  explicit Checker(Operation *op) : SizeChecks(op, describeSource) {}
  void run();

private:
  void check(linalg::LinalgOp linalg);
  void check(tensor::ExtractOp extract);
  void check(tensor::ExtractSliceOp slice);
  void check(tensor::ExpandShapeOp expand);
  void check(tensor::InsertSliceOp slice);
  void check(tensor::CollapseShapeOp collapse);
  void check(tensor::ConcatOp concat);
  void check(tensor::PadOp pad);
  void check(scf::ForOp loop);

  void requireSameSizes(Value lhs, Value rhs);
  void requireSliceFits(OffsetSizeAndStrideOpInterface slice, Value whole);
  Expr valueOf(OpFoldResult number) {
    return {b, getValueOrCreateConstantIndexOp(b, b.getLoc(), number)};
  }
};

} // namespace

void Checker::requireSameSizes(Value lhs, Value rhs) {
  for (int64_t i : llvm::seq(rankOf(lhs)))
    requireEqual({lhs, i}, {rhs, i});
}

void Checker::check(linalg::LinalgOp linalg) {
  SmallVector<std::optional<Extent>> loops(linalg.getNumLoops());
  SmallVector<std::pair<Extent, AffineExpr>> computed;
  for (OpOperand &operand : op->getOpOperands())
    for (auto [i, index] : llvm::enumerate(
             linalg.getMatchingIndexingMap(&operand).getResults())) {
      Extent extent(operand.get(), i);
      auto loop = dyn_cast<AffineDimExpr>(index);
      if (!loop)
        computed.push_back({extent, index});
      else if (loops[loop.getPosition()])
        requireEqual(*loops[loop.getPosition()], extent);
      else
        loops[loop.getPosition()] = extent;
    }

  // As upstream's verifier does, look at the last point of the loops.
  SmallVector<Value> last;
  Expr unused = constant(b, b.getI1Type(), 0);
  for (std::optional<Extent> loop : loops) {
    last.push_back(sizeOf(b, *loop) - 1);
    unused = unused | (Expr(b, last.back()) < 0);
  }
  for (auto [extent, index] : computed) {
    Expr size = sizeOf(b, extent);
    Expr at(b, affine::expandAffineExpr(b, b.getLoc(), index, last, {}));
    require(unused | equal(clamp(at, 0, size), min(at, size - 1)),
            describe(extent) + " is {}, but is indexed at {}", {size, at});
  }
}

void Checker::check(tensor::ExtractOp extract) {
  Expr unused = constant(b, b.getI1Type(), 0);
  Operation *parent = op->getParentOp();
  while (isa<scf::IfOp, scf::ForOp>(parent))
    parent = parent->getParentOp();
  if (isa<linalg::LinalgOp, tensor::GenerateOp>(parent)) {
    b.setInsertionPoint(parent);
    unused = isEmpty(parent->getResult(0));
  }
  for (int64_t i : llvm::seq(extract.getTensor().getType().getRank()))
    requireElements({extract.getTensor(), i}, unused);
}

void Checker::requireSliceFits(OffsetSizeAndStrideOpInterface slice,
                               Value whole) {
  for (auto [i, range] :
       llvm::enumerate(getOrCreateRanges(slice, b, b.getLoc()))) {
    Extent extent(whole, i);
    Expr size = sizeOf(b, extent), step = valueOf(range.stride);
    Expr first = valueOf(range.offset), count = valueOf(range.size);
    Expr last = (count - 1) * step + first;
    // Small factors, so that `last` has not wrapped around.
    Expr fits = isWithin(count, 1, kMaxSize);
    fits = fits & isWithin(step, -kMaxSize, kMaxSize);
    for (Expr end : {first, last})
      fits = fits & isWithin(end, 0, size - 1);
    require(fits | equal(count, 0),
            describe(extent) + " is {}, but the slice takes {} from {} on",
            {size, count, first});
  }
}

void Checker::check(tensor::ExtractSliceOp slice) {
  requireSliceFits(slice, slice.getSource());
}

void Checker::check(tensor::InsertSliceOp slice) {
  requireSliceFits(slice, slice.getDest());
  llvm::SmallBitVector dropped = slice.getDroppedDims();
  int64_t next = 0;
  for (auto [i, count] : llvm::enumerate(slice.getMixedSizes())) {
    if (dropped[i])
      continue;
    Extent extent(slice.getSource(), next++);
    Exprs sizes = {sizeOf(b, extent), valueOf(count)};
    require(equal(sizes[0], sizes[1]),
            describe(extent) + " is {}, but the slice takes {}", sizes);
  }
}

void Checker::check(tensor::ExpandShapeOp expand) {
  SmallVector<OpFoldResult> sizes = expand.getMixedOutputShape();
  for (auto [i, group] : llvm::enumerate(expand.getReassociationIndices())) {
    Extent extent(expand.getSrc(), i);
    Expr size = sizeOf(b, extent), product = indexConstant(b, 1);
    for (int64_t part : group) {
      requireSize(valueOf(sizes[part]));
      // Saturates, so that no product wraps around to the right size.
      product = min(product, kMaxSize + 1);
      product = product * valueOf(sizes[part]);
    }
    require(equal(size, product),
            describe(extent) + " is {}, but is split into {} elements",
            {size, product});
  }
}

void Checker::check(tensor::CollapseShapeOp collapse) {
  Exprs sizes = sizesOf(b, collapse.getSrc());
  for (const ReassociationIndices &group : collapse.getReassociationIndices()) {
    if (group.size() == 1)
      continue;
    Expr product = indexConstant(b, 1);
    for (int64_t part : group)
      product = min(product, kMaxSize + 1) * sizes[part];
    requireSize(product);
  }
}

void Checker::check(tensor::ConcatOp concat) {
  Value first = concat.getInputs()[0];
  for (int64_t i : llvm::seq(concat.getRank())) {
    Expr size = sizeOf(b, {first, i});
    for (Value input : concat.getInputs().drop_front()) {
      if (std::cmp_not_equal(i, concat.getDim()))
        requireEqual({first, i}, {input, i});
      else
        requireSize(size = size + sizeOf(b, {input, i}));
    }
    requireDeclared({concat, i}, size);
  }
}

void Checker::check(tensor::PadOp pad) {
  for (auto [i, low, high] :
       llvm::enumerate(pad.getMixedLowPad(), pad.getMixedHighPad())) {
    Expr size = sizeOf(b, Extent(pad.getSource(), i));
    for (Expr padding : {valueOf(low), valueOf(high)}) {
      requireSize(padding);
      size = size + padding;
    }
    requireSize(size);
    requireDeclared(Extent(pad, i), size);
  }
}

/// A tensor that a kernel's loop carries has one buffer for all steps.
void Checker::check(scf::ForOp loop) {
  b.setInsertionPoint(loop.getBody()->getTerminator());
  for (auto [first, next] :
       llvm::zip_equal(loop.getInitArgs(), loop.getYieldedValues()))
    if (isa<RankedTensorType>(first.getType()))
      requireSameSizes(next, first);
}

void Checker::run() {
  // The elements of a tensor of γ are among the checks of data.
  if (auto decaying = dyn_cast<Decaying>(op);
      decaying && !isa<TensorType>(decaying.getGamma().getType())) {
    Hazard hazard =
        checkGamma(op, decaying.getGamma(), {b, decaying.getGamma()});
    hazard.require(b, !hazard.isBad, hazard.values);
  }
  if (auto dropout = dyn_cast<DropoutOp>(op); dropout && dropout.getRate()) {
    Hazard hazard = checkRate(op, {b, dropout.getRate()});
    hazard.require(b, !hazard.isBad, hazard.values);
  }
  TypeSwitch<Operation *>(op)
      .Case([&](ShapeRule rule) { checkShapeRule(rule, *this); })
      .Case<linalg::LinalgOp, tensor::ExtractOp, tensor::ExtractSliceOp,
            tensor::InsertSliceOp, tensor::ExpandShapeOp,
            tensor::CollapseShapeOp, tensor::ConcatOp, tensor::PadOp,
            scf::ForOp>([&](auto typed) { check(typed); })
      .Case([&](tensor::CastOp cast) {
        if (cast.getType().hasRank() && cast.getSource().getType().hasRank())
          for (int64_t i : llvm::seq(rankOf(cast)))
            requireDeclared({cast, i}, sizeOf(b, {cast.getSource(), i}));
      })
      .Case<tensor::EmptyOp, tensor::GenerateOp, tensor::SplatOp>([&](auto) {
        // A splat's value comes before its sizes.
        for (Value size :
             op->getOperands().drop_front(isa<tensor::SplatOp>(op)))
          requireSize({b, size});
      })
      .Case([&](linalg::SoftmaxOp softmax) {
        requireSameSizes(softmax.getInput(), softmax.getOutput());
      })
      .Default([&](Operation *) {
        if (isElementwiseOnTensors(op))
          for (Value operand : op->getOperands().drop_back())
            if (isa<TensorType>(operand.getType()))
              requireSameSizes(operand, op->getOperands().back());
      });
}

namespace {

struct CheckShapesPass : impl::CheckShapesPassBase<CheckShapesPass> {
  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    llvm::for_each(scope.getOps(), keepWrapping);
    for (Operation *op : scope.getOps())
      if (!isInCheckRegion(op))
        Checker(op).run();
    resolveSizes(scope);
    checkData(scope, backend->getTasks().searchTile);
    checkAppends(scope);
    checkSequences(scope);
    resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
