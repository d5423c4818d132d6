#include "lib/Fusion/JoinProducts.h"

#include "lib/Emit/MapTensors.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

using Leaf = MatrixCode::Leaf;

static constexpr size_t kMaxSegments = 4;

static MatmulOp productOf(const Leaf &leaf) { return cast<MatmulOp>(leaf.op); }

static int64_t widthOf(const Leaf &leaf) {
  return atColumns(shapeOf(productOf(leaf).getLhs()));
}

static std::pair<View, View> factorsOf(const Leaf &leaf,
                                       double *scale = nullptr) {
  MatmulOp op = productOf(leaf);
  View lhs = viewOf(op.getLhs(), /*transposed=*/false, scale);
  View rhs = viewOf(op.getRhs(), !op.getTransposeRhs(), scale);
  return leaf.isTransposed ? std::pair(rhs, lhs) : std::pair(lhs, rhs);
}

/// Whether the keys of both have as many heads, or one has a single head.
static bool haveSameHeads(const Leaf &first, const Leaf &second) {
  if (!productOf(first).getGrouped() && !productOf(second).getGrouped())
    return true;
  auto countHeads = [](const Leaf &leaf) {
    View key = factorsOf(leaf).second;
    return key.layout.size() > 2 ? key[kHeads].staticSize() : 1;
  };
  int64_t x = countHeads(first), y = countHeads(second);
  return !first.isTransposed && !second.isTransposed &&
         (x == 1 || y == 1 || (x == y && ShapedType::isStatic(x)));
}

static bool canJoin(ArrayRef<Leaf> joined, const Leaf &next,
                    const Backend &backend) {
  int64_t width = 0;
  for (const Leaf &leaf : llvm::concat<const Leaf>(joined, ArrayRef(next))) {
    if (ShapedType::isDynamic(widthOf(leaf)) || widthOf(leaf) == 0 ||
        factorsOf(leaf).second.tensor.getDefiningOp<PagedOp>() ||
        (&leaf != &next && !haveSameHeads(leaf, next)))
      return false;
    width += widthOf(leaf);
  }
  // The scores of a few queries are smaller than a copy of K.
  int64_t queries = factorsOf(next).first[kRows].staticSize();
  return joined.size() < kMaxSegments &&
         (ShapedType::isDynamic(queries) || queries > width) &&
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

static Expr unroll(Scalarizer &code, const Leaf &leaf) {
  MatmulOp op = productOf(leaf);
  Builder &b = code.getArgument().builder();
  auto read = [&](Value factor, Expr row, Expr column) {
    Exprs at(batchOf(leaf.point).take_back(shapeOf(factor).size() - 2));
    at.append({row, column});
    for (auto [size, index] : llvm::zip_equal(shapeOf(factor), at))
      index = size == 1 ? indexConstant(b, 0) : index;
    return code.read(factor, at).toF32();
  };
  Expr sum = f32Constant(b, 0);
  Expr row = atRows(leaf.point), column = atColumns(leaf.point);
  for (int64_t i : llvm::seq(widthOf(leaf))) {
    Expr depth = indexConstant(b, i);
    Expr left = read(op.getLhs(), row, depth);
    sum =
        sum + left * (op.getTransposeRhs() ? read(op.getRhs(), column, depth)
                                           : read(op.getRhs(), depth, column));
  }
  return sum;
}

Factors joinProducts(Builder &b, MatrixCode &matrix, const Backend &backend) {
  auto replace = [](const Leaf &leaf, Expr element) {
    Value standIn = leaf.standIn;
    standIn.replaceAllUsesWith(element.to(standIn.getType()));
  };
  // A dynamic width is the greatest, as an unsigned number.
  SmallVector<Leaf> leaves = matrix.leaves;
  std::swap(leaves.front(), *std::ranges::max_element(leaves, {}, [](auto &x) {
              return uint64_t(widthOf(x));
            }));
  // The element itself may be a stand-in.
  Builder &inner = matrix.element.builder();
  auto holder = YieldOp::create(inner, matrix.element.value());
  inner.setInsertionPoint(holder);

  SmallVector<Leaf> joined = {leaves.front()};
  for (const Leaf &leaf : llvm::drop_begin(leaves))
    if (uint64_t(widthOf(leaf)) <= kMaxUnrolledProduct &&
        !productOf(leaf).getGrouped())
      replace(leaf, unroll(matrix.code, leaf));
    else if (canJoin(joined, leaf, backend))
      joined.push_back(leaf);
    else
      replace(leaf, matrix.code.read(leaf.op->getResult(0), leaf.point));

  double scale = 1;
  SmallVector<View> queries, keys;
  SmallVector<Value> inputs;
  for (auto [i, leaf] : llvm::enumerate(joined)) {
    if (i > 0)
      matrix.region.insertArgument(i, b.getF32Type(), b.getLoc());
    replace(leaf, {inner, matrix.region.getArgument(i)});
    auto [query, key] = factorsOf(leaf, joined.size() == 1 ? &scale : nullptr);
    queries.push_back(query);
    keys.push_back(key);
    inputs.append({query.tensor, key.tensor});
  }
  matrix.element = {inner, holder.getOperand(0)};
  inner.setInsertionPointToEnd(holder->getBlock());
  holder.erase();
  for (const Leaf &leaf : leaves)
    leaf.standIn.getDefiningOp()->erase();

  if (joined.size() == 1)
    return {queries.front(), keys.front(), scale, {}, inputs};
  return {concatenate(b, queries), concatenate(b, keys), scale,
          llvm::map_to_vector(joined, widthOf), inputs};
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
