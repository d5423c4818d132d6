#include "lib/Fusion/Retention/Epilogue.h"

#include "lib/Emit/WidenFloats.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace attn {

Operation *findOnlyReader(Value tensor) {
  Operation *reader = nullptr;
  for (Operation *user : tensor.getUsers()) {
    if (isa<tensor::DimOp>(user) || user == reader)
      continue;
    if (reader || user->getBlock() != tensor.getParentBlock())
      return nullptr;
    reader = user;
  }
  return reader;
}

EpilogueBuilder::EpilogueBuilder(Builder &outer, Value start,
                                 ArrayRef<Expr> sizes)
    : outer(outer), sizes(sizes),
      scalarizer(outer, body, /*dots=*/Value(), sizes.size()), current(start),
      element(scalarizer.getArgument()) {
  for (int64_t i : llvm::seq(std::ssize(sizes)))
    dimensions.push_back({i});
}

void EpilogueBuilder::scale(double factor) { element = element * factor; }

void EpilogueBuilder::scaleAsOnDiagonal(Value dots, Value weights,
                                        Expr offset) {
  Exprs point(scalarizer.getCoordinates());
  point.back() = point.end()[-2] + scalarizer.scalar(offset.value());
  if (dots)
    scalarizer.bind(dots, point, element);
  Expr weight = scalarizer.elementOf(weights, point).toF32();
  element = dots ? weight : weight * element;
}

Exprs EpilogueBuilder::pointIn(const Dimensions &shape) {
  ArrayRef<Expr> coordinates = scalarizer.getCoordinates();
  Exprs point;
  for (ArrayRef<int64_t> joined : shape) {
    Expr position = coordinates[joined.front()];
    for (int64_t i : joined.drop_front())
      position =
          position * scalarizer.scalar(sizes[i].value()) + coordinates[i];
    point.push_back(position);
  }
  return point;
}

/// Whether two sizes are provably equal.
static bool isSameSize(OpFoldResult lhs, OpFoldResult rhs) {
  auto dimOf = [](OpFoldResult size) {
    auto value = dyn_cast<Value>(size);
    return value ? value.getDefiningOp<tensor::DimOp>() : nullptr;
  };
  tensor::DimOp left = dimOf(lhs), right = dimOf(rhs);
  return isEqualConstantIntOrValue(lhs, rhs) ||
         (left && right && left.getSource() == right.getSource() &&
          isEqualConstantIntOrValue(left.getIndex(), right.getIndex()));
}

/// Follows an expansion that cuts between the kernel's dimensions.
std::optional<EpilogueBuilder::Dimensions>
EpilogueBuilder::followExpand(tensor::ExpandShapeOp op) const {
  SmallVector<OpFoldResult> wanted = op.getMixedOutputShape();
  Dimensions result(wanted.size());
  for (auto [joined, parts] :
       llvm::zip(dimensions, op.getReassociationIndices())) {
    ArrayRef<int64_t> left = joined;
    for (int64_t part : llvm::reverse(ArrayRef(parts).drop_front())) {
      size_t count = 1;
      if (!isSameSize(wanted[part], sizes[left.back()].value())) {
        int64_t product = 1;
        for (count = 0; count < left.size() && product > 0 &&
                        !isConstantIntValue(wanted[part], product);)
          product *=
              sizes[left[left.size() - ++count]].asConstant().value_or(0);
        if (product == 0)
          return std::nullopt;
      }
      if (count == 0 || count >= left.size())
        return std::nullopt;
      result[part].assign(left.take_back(count));
      left = left.drop_back(count);
    }
    result[parts.front()].assign(left);
  }
  return result;
}

std::optional<EpilogueBuilder::Dimensions>
EpilogueBuilder::followReshape(Operation *op) const {
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return followExpand(expand);
  auto collapse = dyn_cast<tensor::CollapseShapeOp>(op);
  if (!collapse || collapse.getResultType().getRank() == 0)
    return std::nullopt;
  Dimensions result;
  for (const ReassociationIndices &parts : collapse.getReassociationIndices()) {
    result.emplace_back();
    for (int64_t part : parts)
      llvm::append_range(result.back(), dimensions[part]);
  }
  return result;
}

/// Follows an op that makes one element out of each element of `current`.
std::optional<EpilogueBuilder::Dimensions>
EpilogueBuilder::followPointwise(Operation *op) const {
  if (!isPointwise(op))
    return std::nullopt;
  if (isa<ScaleOp, tensor::CastOp>(op) || isElementwiseOnTensors(op))
    return dimensions;
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  if (!linalg)
    return std::nullopt;
  SetVector<AffineMap> maps;
  for (OpOperand &operand : op->getOpOperands())
    if (operand.get() == current)
      maps.insert(linalg.getMatchingIndexingMap(&operand));
  if (maps.size() != 1 || !maps.front().isPermutation())
    return std::nullopt;
  AffineMap toResult = linalg.getIndexingMapsArray().back().compose(
      inversePermutation(maps.front()));
  Dimensions result;
  for (unsigned i : llvm::seq(toResult.getNumResults()))
    result.push_back(dimensions[toResult.getDimPosition(i)]);
  return result;
}

/// Takes a norm whose groups each lie within one row of the kernel.
bool EpilogueBuilder::absorb(GroupNormOp norm) {
  ArrayRef<int64_t> channels = dimensions[norm.getAxes().front()];
  if (normalizes || norm.getInput() != current || norm.getAxes().size() != 1 ||
      channels.back() != std::ssize(sizes) - 1 ||
      llvm::is_contained(norm->getOperands().drop_front(), current))
    return false;
  int64_t rows = 1;
  for (int64_t i : channels.drop_back())
    rows *= sizes[i].asConstant().value_or(0);
  if (rows == 0 || norm.getGroups() % rows != 0)
    return false;

  Builder &b = element.builder();
  Expr result(b,
              NormalizeOp::create(b, element.toF32(), norm.getGroups() / rows,
                                  norm.getEpsilon(), norm.getRms()));
  Exprs point = pointIn(dimensions);
  if (norm.getWeight())
    result = result * scalarizer.elementOf(norm.getWeight(), point).toF32();
  if (norm.getBias())
    result = result + scalarizer.elementOf(norm.getBias(), point).toF32();
  element = result;
  return normalizes = true;
}

void EpilogueBuilder::absorbReaders(bool hasWholeRows) {
  while (Operation *op = findOnlyReader(current)) {
    if (op->getNumResults() != 1 ||
        !isa<RankedTensorType>(op->getResult(0).getType()))
      return;
    Value result = op->getResult(0);
    Type type = getElementTypeOrSelf(result);
    if (!type.isF32() && !type.isF16() && !type.isBF16())
      return;

    if (auto norm = dyn_cast<GroupNormOp>(op)) {
      if (!hasWholeRows || !absorb(norm))
        return;
    } else if (std::optional<Dimensions> reshaped = followReshape(op)) {
      dimensions = *reshaped;
    } else if (std::optional<Dimensions> moved = followPointwise(op)) {
      Exprs from = pointIn(dimensions), to;
      for (const ReassociationIndices &joined : *moved)
        to.push_back(from[llvm::find(dimensions, joined) - dimensions.begin()]);
      scalarizer.bind(current, from, element);
      element = scalarizer.elementOf(result, to);
      dimensions = *moved;
    } else {
      return;
    }
    current = result;
  }
}

/// The kernel's dimensions, in the order of memory.
SmallVector<int64_t> EpilogueBuilder::getOrder() const {
  SmallVector<int64_t> order;
  for (const ReassociationIndices &joined : dimensions)
    llvm::append_range(order, joined);
  return order;
}

Value EpilogueBuilder::createOutput() const {
  SmallVector<OpFoldResult> mixed;
  for (int64_t i : getOrder())
    mixed.push_back(getAsOpFoldResult(sizes[i].value()));
  return tensor::EmptyOp::create(outer, mixed, getElementTypeOrSelf(current));
}

DenseI64ArrayAttr EpilogueBuilder::getLayout() const {
  SmallVector<int64_t> order = getOrder();
  if (isIdentityPermutation(order))
    return {};
  return outer.getDenseI64ArrayAttr(invertPermutationVector(order));
}

Value EpilogueBuilder::reshape(Value result) const {
  Dimensions groups = dimensions;
  int64_t next = 0;
  for (ReassociationIndices &group : groups)
    for (int64_t &position : group)
      position = next++;
  if (groups.size() != sizes.size())
    result = tensor::CollapseShapeOp::create(outer, result, groups);
  return outer.createOrFold<tensor::CastOp>(current.getType(), result);
}

void dropUnusedCaptures(Region &region, MutableOperandRange captures) {
  unsigned first = region.getNumArguments() - captures.size();
  for (unsigned i : llvm::reverse(llvm::seq<unsigned>(captures.size())))
    if (region.getArgument(first + i).use_empty()) {
      region.eraseArgument(first + i);
      captures.erase(i);
    }
}

void EpilogueBuilder::finish(Region &region, MutableOperandRange captures) {
  Builder &b = element.builder();
  auto yield = YieldOp::create(b, element.toF32().value());
  region.takeBody(body);
  widenFloats(region, b.getF32Type());
  IRRewriter rewriter(b.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, region.getParentOp());
  if (yield.getOperand(0) == region.getArgument(0)) {
    rewriter.eraseBlock(&region.front());
    return;
  }
  captures.assign(scalarizer.getCaptures());
  dropUnusedCaptures(region, captures);
}

} // namespace attn
