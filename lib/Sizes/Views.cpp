#include "lib/Sizes/Views.h"

#include "dialect/Shapes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

Value getViewed(Operation *op) {
  bool isView = isa_and_present<linalg::TransposeOp, linalg::BroadcastOp,
                                tensor::ExpandShapeOp, tensor::CollapseShapeOp,
                                tensor::ExtractSliceOp, tensor::CastOp>(op) &&
                isa<RankedTensorType>(op->getOperand(0).getType()) &&
                isa<RankedTensorType>(op->getResult(0).getType());
  return isView ? op->getOperand(0) : Value();
}

Value skipConversions(Value tensor) {
  while (
      isa_and_present<arith::ExtFOp, arith::TruncFOp>(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

bool hasPlainMaps(linalg::LinalgOp op) {
  return llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
    return map.isProjectedPermutation(/*allowZeroInResults=*/true);
  });
}

//===----------------------------------------------------------------------===//
// Walking
//===----------------------------------------------------------------------===//

static bool isUnit(Value tensor, int64_t dimension) {
  return Extent(tensor, dimension).staticSize() == 1;
}

ViewWalker::ViewWalker(Value origin, FunctionSizes *sizes)
    : origin(origin), tensor(origin), sizes(sizes) {
  for (int64_t i : llvm::seq(rankOf(origin)))
    parts.push_back({Part{i}});
}

ViewWalker ViewWalker::join(Value coarse, Groups groups) const {
  ViewWalker next = across(coarse);
  next.parts.assign(groups.size(), {});
  for (auto [joined, group] : llvm::zip_equal(next.parts, groups))
    for (int64_t i : group)
      for (const Part &inner : parts[i]) {
        Part *outer = joined.empty() ? nullptr : &joined.back();
        if (!outer || outer->axis != inner.axis || !inner.size ||
            outer->stride != inner.stride * *inner.size) {
          joined.push_back(inner);
          continue;
        }
        outer->stride = inner.stride;
        if (outer->size)
          outer->size = *outer->size * *inner.size;
      }
  return next;
}

/// Takes the inner parts that make up `wanted` away.
std::optional<ViewWalker::Parts> ViewWalker::takeInner(Parts &from,
                                                       Extent wanted) const {
  if (wanted.staticSize() == 1)
    return !from.empty() && isUnit(origin, from.back().axis)
               ? Parts{from.pop_back_val()}
               : Parts();
  FunctionSizes local;
  FunctionSizes &known = sizes ? *sizes : local;
  Parts taken;
  for (Size rest = known.of(wanted); rest != 1;) {
    if (from.empty() || rest == 0)
      return std::nullopt;
    Part &last = from.back();
    std::optional<Size> size =
        last.size ? last.size
                  : known.of(Extent(origin, last.axis)).dividedBy(last.stride);
    if (std::optional<Size> others = rest.dividedBy(size.value_or(0))) {
      taken.insert(taken.begin(), from.pop_back_val());
      rest = *others;
      continue;
    }
    // Where one part is all that is left, the reshape proves that it divides.
    std::optional<Size> outer = size ? size->dividedBy(rest) : std::nullopt;
    if (!sizes || (!outer && (last.size || from.size() > 1)))
      return std::nullopt;
    taken.insert(taken.begin(), {last.axis, last.stride, rest});
    last = {last.axis, last.stride * rest, last.size ? outer : std::nullopt};
    break;
  }
  return taken;
}

std::optional<ViewWalker> ViewWalker::cut(Value fine, Groups groups) const {
  ViewWalker next = across(fine);
  next.parts.assign(rankOf(fine), {});
  for (auto [joined, group] : llvm::zip_equal(parts, groups)) {
    ArrayRef<Part> unplaced = joined;
    ArrayRef<int64_t> dimensions = group;
    while (dimensions.size() > 1 && isUnit(fine, dimensions.front())) {
      Parts &unit = next.parts[dimensions.consume_front()];
      if (!unplaced.empty() && isUnit(origin, unplaced.front().axis))
        unit.push_back(unplaced.consume_front());
    }
    // The outermost dimension keeps what the others leave.
    Parts &rest = next.parts[dimensions.consume_front()];
    rest.assign(unplaced);
    for (int64_t i : llvm::reverse(dimensions)) {
      std::optional<Parts> inner = takeInner(rest, {fine, i});
      if (!inner)
        return std::nullopt;
      next.parts[i] = *inner;
    }
  }
  return next;
}

/// How an op indexes `operand` and its result, if each index is a loop or 0.
static std::optional<std::pair<AffineMap, AffineMap>>
findMaps(OpOperand &operand) {
  Operation *op = operand.getOwner();
  if (auto linalg = dyn_cast<linalg::LinalgOp>(op)) {
    if (!hasPlainMaps(linalg))
      return std::nullopt;
    return std::pair(linalg.getMatchingIndexingMap(&operand),
                     linalg.getIndexingMapsArray().back());
  }
  Value input = operand.get(), result = op->getResult(0);
  auto loops = AffineMap::getMultiDimIdentityMap(
      std::max(rankOf(input), rankOf(result)), op->getContext());
  if (isa<tensor::CastOp>(op))
    return std::pair(loops, loops);
  if (isa<LogSumExpOp>(op))
    return std::pair(loops, loops.getMajorSubMap(rankOf(result)));
  auto pointwise = dyn_cast<Pointwise>(op);
  if (pointwise ? pointwise.getSkippedDimensions(operand.getOperandNumber()) > 0
                : !isElementwiseOnTensors(op))
    return std::nullopt;
  // These line up at the right, and a static 1 broadcasts.
  SmallVector<AffineExpr> indices;
  for (int64_t i = -rankOf(input); i < 0; ++i)
    indices.push_back(isUnit(input, i) && !isUnit(result, i)
                          ? getAffineConstantExpr(0, op->getContext())
                          : loops.getResult(rankOf(result) + i));
  return std::pair(AffineMap::get(rankOf(result), 0, indices, op->getContext()),
                   loops);
}

std::optional<ViewWalker>
ViewWalker::step(OpOperand &operand, bool isUp,
                 std::optional<int64_t> reduced) const {
  Operation *op = operand.getOwner();
  if (op->getNumResults() != 1 ||
      !isa<RankedTensorType>(op->getResult(0).getType()) ||
      !isa<RankedTensorType>(operand.get().getType()))
    return std::nullopt;
  Value other = isUp ? operand.get() : op->getResult(0);
  auto reshape = [&](Groups groups, bool joins) {
    return joins ? join(other, groups) : cut(other, groups);
  };
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return reshape(expand.getReassociationIndices(), isUp);
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    return reshape(collapse.getReassociationIndices(), !isUp);

  std::optional<std::pair<AffineMap, AffineMap>> maps = findMaps(operand);
  if (!maps)
    return std::nullopt;
  auto [read, written] = *maps;
  SmallVector<std::optional<Parts>> loops(read.getNumDims());
  for (auto [i, index] : llvm::enumerate((isUp ? written : read).getResults()))
    if (auto loop = dyn_cast<AffineDimExpr>(index))
      loops[loop.getPosition()] = parts[i];
    else if (!isUnit(tensor, static_cast<int64_t>(i)))
      return std::nullopt;
  for (auto [i, along] : llvm::enumerate(loops)) {
    if (written.isFunctionOfDim(i))
      continue;
    if (!reduced || (!isUp && along != Parts{{*reduced}}))
      return std::nullopt;
    along = Parts{{*std::exchange(reduced, {})}};
  }

  ViewWalker next = across(other);
  next.parts.clear();
  for (auto [i, index] :
       llvm::enumerate((isUp ? read : written).getResults())) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    std::optional<Parts> along =
        loop ? loops[loop.getPosition()] : std::nullopt;
    if (!along && !isUnit(other, static_cast<int64_t>(i)))
      return std::nullopt;
    next.parts.push_back(along.value_or(Parts()));
  }
  return next;
}

std::optional<ViewWalker> ViewWalker::up(OpOperand &operand,
                                         std::optional<int64_t> reduced) const {
  return step(operand, /*isUp=*/true, reduced);
}

std::optional<ViewWalker> ViewWalker::up() const {
  Operation *op = tensor.getDefiningOp();
  return getViewed(op) ? up(op->getOpOperand(0)) : std::nullopt;
}

std::optional<ViewWalker>
ViewWalker::down(OpOperand &use, std::optional<int64_t> reduced) const {
  return step(use, /*isUp=*/false, reduced);
}

SmallVector<ReassociationIndices> ViewWalker::getAxes() const {
  return llvm::map_to_vector(parts, [](const Parts &joined) {
    return ReassociationIndices(
        llvm::map_range(joined, std::mem_fn(&Part::axis)));
  });
}

std::optional<SmallVector<int64_t>> ViewWalker::getLayout() const {
  SmallVector<int64_t> order;
  for (const Parts &joined : parts)
    if (joined.size() == 1 && joined.front().isWhole())
      order.push_back(joined.front().axis);
  if (order.size() != parts.size() || std::ssize(order) != rankOf(origin))
    return std::nullopt;
  return invertPermutationVector(order);
}

//===----------------------------------------------------------------------===//
// Making views
//===----------------------------------------------------------------------===//

Value transpose(Builder &b, Value tensor, ArrayRef<int64_t> permutation) {
  if (isIdentityPermutation(permutation))
    return tensor;
  auto type = cast<ShapedType>(tensor.getType());
  Value empty =
      createEmpty(b, type.clone(applyPermutation(type.getShape(), permutation)),
                  applyPermutation(sizesOf(b, tensor), permutation));
  return linalg::TransposeOp::create(b, tensor, empty, permutation)
      ->getResult(0);
}

Value expand(Builder &b, Value tensor, ArrayRef<ReassociationIndices> groups,
             ArrayRef<OpFoldResult> sizes) {
  auto type = RankedTensorType::get(decomposeMixedValues(sizes).first,
                                    getElementTypeOrSelf(tensor));
  // A dimension must be dynamic exactly if one of its parts is.
  tensor = castTo(b, tensor,
                  tensor::CollapseShapeOp::inferCollapsedType(type, groups));
  if (groups.size() == sizes.size())
    return tensor;
  return tensor::ExpandShapeOp::create(b, type, tensor, groups, sizes);
}

Value collapse(Builder &b, Value tensor,
               ArrayRef<ReassociationIndices> groups) {
  if (rankOf(tensor) == std::ssize(groups))
    return tensor;
  return tensor::CollapseShapeOp::create(b, tensor, groups);
}

Value castTo(Builder &b, Value tensor, Type type) {
  return b.createOrFold<tensor::CastOp>(type, tensor);
}

} // namespace attn
