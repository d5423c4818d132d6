#include "lib/Fusion/JoinProducts.h"

#include "dialect/MapTensors.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

using Leaf = MatrixCode::Leaf;

static constexpr size_t kMaxSegments = 4;

/// A dynamic width is the greatest.
static uint64_t widthOf(const Leaf &leaf) {
  return atColumns(shapeOf(cast<MatmulOp>(leaf.op).getLhs()));
}

namespace {

/// One product, with a row of Q for each query and a row of K for each key.
struct Part {
  View query, key;
  bool isGrouped;

  int64_t getWidth() const { return query[kColumns].staticSize(); }
  /// Its scores are then smaller than a copy of K.
  bool hasFewQueries() const {
    int64_t queries = query[kRows].staticSize();
    return ShapedType::isStatic(queries) && queries <= getWidth();
  }
  int64_t countHeads() const {
    return key.layout.size() > 2 ? key[kHeads].staticSize() : 1;
  }
};

} // namespace

/// A copy of `factor` with the row that `point` names for each query or key,
/// as `axis` says. So a slice, a join or a shuffle of scores needs no matrix.
static View gatherRows(Builder &b, MatrixCode &matrix, ArrayRef<Extent> extents,
                       int64_t axis, const View &factor, ArrayRef<Expr> point,
                       Expr groupSize) {
  int64_t rank = std::ssize(extents);
  SmallVector<OpFoldResult> sizes;
  for (auto [i, extent] : llvm::enumerate(batchOf(extents)))
    sizes.push_back(matrix.uses(point, int64_t(i) - rank)
                        ? getAsOpFoldResult(sizeOf(b, extent))
                        : b.getIndexAttr(1));
  for (Extent extent : {extents[rank + axis], factor[kColumns]})
    sizes.push_back(getAsOpFoldResult(sizeOf(b, extent)));
  Value empty =
      tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(factor.tensor));
  return View(mapTensors(b, {}, whole(empty), [&](ArrayRef<Expr>) {
    Exprs own = getPoint(b, empty), coordinates = own;
    atColumns(coordinates) = atRows(own);
    IRMapping values;
    values.map(unwrap(matrix.code.getCoordinates()), unwrap(coordinates));
    ArrayRef<Value> captures = matrix.code.getCaptures();
    values.map(matrix.region.getArguments().take_back(captures.size()),
               captures);
    Exprs at;
    for (Value index : point)
      at.push_back(inlineValue(b, matrix.region, index, values, readTensor));
    at.push_back(atColumns(own));
    if (groupSize.value())
      atHeads(at) = atHeads(at) / groupSize;
    return readTensor(
        {}, {b, factor.tensor},
        applyPermutation(ArrayRef(at), invertPermutationVector(factor.layout)));
  }));
}

static Part createPart(Builder &b, MatrixCode &matrix, ArrayRef<Extent> extents,
                       const Leaf &leaf, Factors &factors, double *scale) {
  auto op = cast<MatmulOp>(leaf.op);
  View lhs = viewOf(op.getLhs(), /*transposed=*/false, scale);
  View rhs = viewOf(op.getRhs(), !op.getTransposeRhs(), scale);
  factors.inputs.append({lhs.tensor, rhs.tensor});
  bool isGathered = leaf.isMoved || (leaf.isTransposed && op.getGrouped());
  if (isGathered) {
    auto gather = [&](const View &factor, Expr row, bool isQuery, Expr group) {
      Exprs point(batchOf(leaf.point).take_back(factor.layout.size() - 2));
      point.push_back(row);
      return gatherRows(b, matrix, extents, isQuery ? kRows : kColumns, factor,
                        point, group);
    };
    Expr group = op.getGrouped()
                     ? sizeOf(b, lhs[kHeads]) / max(sizeOf(b, rhs[kHeads]), 1)
                     : Expr();
    lhs = gather(lhs, atRows(leaf.point), !leaf.isTransposed, Expr());
    rhs = gather(rhs, atColumns(leaf.point), leaf.isTransposed, group);
  }
  if (leaf.isTransposed)
    std::swap(lhs, rhs);
  return {lhs, rhs, op.getGrouped() && !isGathered};
}

static bool canJoin(ArrayRef<Part> parts, const Backend &backend) {
  int64_t width = 0;
  const Part &last = parts.back();
  for (const Part &part : parts) {
    int64_t x = part.countHeads(), y = last.countHeads();
    bool haveSameHeads = &part == &last || x == 1 || y == 1 ||
                         (!part.isGrouped && !last.isGrouped) ||
                         (x == y && ShapedType::isStatic(x));
    if (part.getWidth() <= 0 || !haveSameHeads)
      return false;
    width += part.getWidth();
  }
  return parts.size() <= kMaxSegments &&
         !llvm::errorToBool(backend.checkWidth("Q", width));
}

/// The parts side by side, each broadcast to the batch of all.
static View concatenate(Builder &b, ArrayRef<View> parts) {
  SmallVector<Extent> extents;
  Type element = getElementTypeOrSelf(parts.front().tensor);
  for (const View &part : parts) {
    if (getElementTypeOrSelf(part.tensor) != element)
      element = b.getF32Type();
    for (int64_t i : llvm::seq(std::ssize(part.layout)))
      if (i == std::ssize(extents))
        extents.push_back(part[-1 - i]);
      else if (extents[i].staticSize() == 1)
        extents[i] = part[-1 - i];
  }
  std::ranges::reverse(extents);

  SmallVector<Value> copies;
  for (const View &part : parts) {
    extents.back() = part[kColumns];
    Value empty = tensor::EmptyOp::create(
        b,
        llvm::map_to_vector(
            extents, [&](Extent x) { return getAsOpFoldResult(sizeOf(b, x)); }),
        element);
    Loops loops = loopsOf(empty);
    Indexed source(
        part.tensor,
        applyPermutation(ArrayRef(loops).take_back(part.layout.size()),
                         invertPermutationVector(part.layout)));
    copies.push_back(mapTensors(b, source, whole(empty), [&](ArrayRef<Expr> x) {
      return x[0].to(element);
    }));
  }
  return View(tensor::ConcatOp::create(b, std::ssize(extents) - 1, copies));
}

Factors joinProducts(Builder &b, MatrixCode &matrix, ArrayRef<Extent> extents,
                     const Backend &backend) {
  SmallVector<Leaf> leaves = matrix.leaves;
  std::swap(leaves.front(), *std::ranges::max_element(leaves, {}, widthOf));
  auto replace = [&](Value standIn, Expr element) {
    element = element.to(standIn.getType());
    standIn.replaceAllUsesWith(element);
    if (matrix.element.value() == standIn)
      matrix.element = element;
    standIn.getDefiningOp()->erase();
  };

  Factors factors = {View(leaves.front().op->getOperand(0)),
                     View(leaves.front().op->getOperand(1))};
  SmallVector<Part> parts;
  SmallVector<Value> standIns;
  for (const Leaf &leaf : leaves) {
    auto op = cast<MatmulOp>(leaf.op);
    if (!parts.empty() && widthOf(leaf) <= kMaxUnrolledProduct &&
        !op.getGrouped()) {
      replace(leaf.standIn, matrix.multiply(op, leaf.point));
      continue;
    }
    parts.push_back(createPart(b, matrix, extents, leaf, factors,
                               leaves.size() == 1 ? &factors.scale : nullptr));
    bool isSmall = parts.size() > 1 && parts.back().hasFewQueries();
    if (isSmall)
      factors.small.push_back(op);
    if (parts.size() == 1 || (!isSmall && canJoin(parts, backend))) {
      standIns.push_back(leaf.standIn);
      factors.products.push_back(op);
    } else {
      parts.pop_back();
      replace(leaf.standIn, matrix.code.read(op, leaf.point));
    }
  }
  for (auto [i, standIn] : llvm::enumerate(standIns)) {
    if (i > 0)
      matrix.region.insertArgument(i, b.getF32Type(), b.getLoc());
    replace(standIn, {matrix.element.builder(), matrix.region.getArgument(i)});
  }

  auto join = [&](View Part::*side) {
    return parts.size() == 1
               ? parts.front().*side
               : concatenate(b, llvm::map_to_vector(parts, std::mem_fn(side)));
  };
  factors.query = join(&Part::query);
  factors.key = join(&Part::key);
  factors.segments = llvm::map_to_vector(parts, std::mem_fn(&Part::getWidth));
  return factors;
}

void addUpSegments(AttentionOp op) {
  if (!op.getSegments())
    return;
  Region &score = op.getScore();
  // The products, each times the same constant, and the sums of those alone.
  SetVector<Value> terms;
  std::optional<double> common;
  for (Value product : score.getArguments().take_front(op.getProductCount())) {
    double factor = 1;
    for (; product.hasOneUse() && getFactor(*product.user_begin());
         product = product.user_begin()->getResult(0))
      factor *= *getFactor(*product.user_begin());
    if (common.value_or(factor) != factor || !product.hasOneUse())
      return;
    common = factor;
    terms.insert(product);
  }
  Value first = terms.front();
  for (auto sum : score.getOps<arith::AddFOp>())
    if (terms.size() > 1 && terms.contains(sum.getLhs()) &&
        terms.contains(sum.getRhs()) &&
        (terms.size() == 2 || sum->hasOneUse())) {
      terms.set_subtract(sum->getOperands());
      terms.insert(sum);
    }
  if (terms.size() > 1)
    return;
  Value(terms.front()).replaceAllUsesWith(first);
  unsigned count = op.getProductCount();
  simplifyRegions(op);
  score.front().eraseArguments(1, count - 1);
  op.removeSegmentsAttr();
  simplifyRegions(op);
}

} // namespace attn
