#include "lib/Fusion/Fold.h"

#include "dialect/MapTensors.h"
#include "lib/Sizes/Views.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attn {

/// Whether a constant index takes one slice of a longer dimension.
static bool slices(linalg::LinalgOp op, OpOperand &operand) {
  for (auto [size, index] :
       llvm::zip(op.getShape(&operand),
                 op.getMatchingIndexingMap(&operand).getResults()))
    if (size != 1 && !isa<AffineDimExpr>(index))
      return true;
  return false;
}

std::optional<Fold> Fold::match(Operation *candidate) {
  auto op = dyn_cast<linalg::LinalgOp>(candidate);
  if (!op || op->getNumResults() != 1 || op.getNumReductionLoops() == 0 ||
      !isMemoryEffectFree(op) || !hasPlainMaps(op) ||
      llvm::any_of(op->getOpOperands(),
                   [&](OpOperand &operand) { return slices(op, operand); }))
    return std::nullopt;
  Value total = op.getRegionOutputArgs().front();
  if (!total.hasOneUse())
    return std::nullopt;
  Operation *combiner = *total.user_begin();
  if (combiner->getNumOperands() != 2 ||
      !combiner->hasTrait<OpTrait::IsCommutative>() ||
      op.getBlock()->getTerminator()->getOperand(0) != combiner->getResult(0))
    return std::nullopt;
  return Fold{op, combiner,
              combiner->getOperand(combiner->getOperand(0) == total)};
}

std::optional<Fold::Axes> Fold::findRows(OpOperand &matrix) {
  Axes axes(op.getMatchingIndexingMap(&matrix).getResults());
  auto isReduced = [&](AffineExpr axis) {
    auto loop = dyn_cast<AffineDimExpr>(axis);
    return loop && linalg::isReductionIterator(
                       op.getIteratorTypesArray()[loop.getPosition()]);
  };
  if (axes.size() < 2 ||
      llvm::count_if(axes, llvm::IsaPred<AffineDimExpr>) != op.getNumLoops())
    return std::nullopt;
  if (!isReduced(atColumns(axes)))
    std::swap(atRows(axes), atColumns(axes));
  return isReduced(atColumns(axes)) ? std::optional(axes) : std::nullopt;
}

/// Where each of `indices` stands among `axes`. A unit gets a loop of its own,
/// numbered from `spare` on, if that is given.
static Loops findLoops(ArrayRef<AffineExpr> indices, ArrayRef<AffineExpr> axes,
                       std::optional<int64_t> spare = std::nullopt) {
  return llvm::map_to_vector(indices, [&](AffineExpr index) -> int64_t {
    if (isa<AffineDimExpr>(index))
      return llvm::find(axes, index) - axes.begin();
    return spare ? (*spare)++ : 0;
  });
}

Value Fold::createTerms(Builder &b, const Axes &axes, Conversion convert) {
  SmallVector<Range> ranges = op.createLoopRanges(b, b.getLoc());
  SmallVector<int64_t> known = op.getStaticLoopRanges();
  SmallVector<OpFoldResult> sizes;
  for (AffineExpr axis : axes) {
    auto loop = dyn_cast<AffineDimExpr>(axis);
    int64_t size = loop ? known[loop.getPosition()] : 1;
    sizes.push_back(ShapedType::isStatic(size)
                        ? b.getIndexAttr(size)
                        : ranges[loop.getPosition()].size);
  }
  SmallVector<Indexed> inputs;
  for (OpOperand *input : op.getDpsInputOperands())
    inputs.emplace_back(
        input->get(),
        findLoops(op.getMatchingIndexingMap(input).getResults(), axes));

  Value empty = tensor::EmptyOp::create(
      b, sizes, convert ? b.getF32Type() : term.getType());
  return mapTensors(b, inputs, whole(empty), [&](ArrayRef<Expr> x) {
    IRMapping values;
    values.map(op.getRegionInputArgs(), unwrap(x.drop_back()));
    for (Operation &scalar : op.getBlock()->without_terminator())
      if (auto index = dyn_cast<linalg::IndexOp>(scalar))
        values.map(
            index.getResult(),
            loopIndex(b, findLoops(b.getAffineDimExpr(index.getDim()), axes)[0])
                .value());
      else if (&scalar != combiner)
        b.clone(scalar, values);
    Expr element(b, values.lookupOrDefault(term));
    return convert ? convert(element) : element;
  });
}

Expr Fold::combine(Expr total, Expr next) const {
  Builder &b = total.builder();
  return {
      b, clone(b, combiner, total.type(), unwrap({total, next}))->getResult(0)};
}

void Fold::replace(Builder &b, const Axes &axes, Value rows,
                   Conversion convert) {
  OpOperand *start = op.getDpsInitOperand(0);
  Loops loops = findLoops(op.getMatchingIndexingMap(start).getResults(), axes,
                          std::ssize(shapeOf(rows)));
  Value result =
      mapTensors(b, whole(rows), {start->get(), loops}, [&](ArrayRef<Expr> x) {
        return combine(x[1], (convert ? convert(x[0]) : x[0]).to(x[1].type()));
      });
  op->replaceAllUsesWith(ValueRange(result));
}

} // namespace attn
