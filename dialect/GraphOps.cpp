// The products and softmaxes of the graph level. The labels are Spec.md's.

#include "dialect/MapTensors.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn {

//===----------------------------------------------------------------------===//
// attn.matmul
//===----------------------------------------------------------------------===//

/// Whether a dimension, counted from the end, is missing or a static 1.
static bool stretches(Value tensor, int64_t fromEnd) {
  return -fromEnd > rankOf(tensor) || Extent(tensor, fromEnd).staticSize() == 1;
}

LogicalResult MatmulOp::stateShapes(ShapeFacts &facts) {
  Value lhs = getLhs(), rhs = getRhs();
  auto refuse = [&](StringRef why) {
    return emitOpError() << "cannot multiply " << toString(shapeOf(lhs))
                         << " by " << toString(shapeOf(rhs))
                         << (getTransposeRhs() ? " transposed: " : ": ") << why;
  };
  // C1
  int64_t lowestRank = std::min(rankOf(lhs), rankOf(rhs));
  if (lowestRank < 2)
    return refuse("both must be matrices");
  // C3
  if (getGrouped() && lowestRank < 3)
    return refuse("'grouped' needs heads in both");
  // C4
  SizeFormulas sizes;
  for (int64_t i = -std::max(rankOf(lhs), rankOf(rhs)); i < kRows; ++i) {
    bool isGroup = getGrouped() && i == kHeads;
    bool takesRhs = !isGroup && stretches(lhs, i) && -i <= rankOf(rhs);
    sizes.emplace_back(Extent(takesRhs ? rhs : lhs, i));
    if (!isGroup && !takesRhs && !stretches(rhs, i) &&
        !facts.unify(sizes.back(), {rhs, i}))
      return refuse("the batch sizes differ");
  }
  // C2
  if (!facts.equal({lhs, kColumns},
                   {rhs, getTransposeRhs() ? kColumns : kRows}))
    return refuse("the contracted sizes differ");
  // C3
  if (getGrouped() && !facts.divides({rhs, kHeads}, {lhs, kHeads}))
    return refuse("the right side's heads must divide the left side's");
  // C5
  sizes.append(
      {Extent(lhs, kRows), Extent(rhs, getTransposeRhs() ? kRows : kColumns)});
  return facts.give(sizes);
}

Extent MatmulOp::getSourceOf(int64_t dimension) {
  return *(*findFormulas(getResult()))[dimension].asExtent();
}

/// The element of a grouped product's right side, whose head is no affine
/// function of the loops.
static Expr readGrouped(Builder &b, const Indexed &rhs, Expr groupSize) {
  ArrayRef<int64_t> shape = shapeOf(rhs.operand);
  Exprs indices;
  for (auto [size, loop] :
       llvm::zip(shape, ArrayRef(rhs.loops).take_back(shape.size())))
    indices.push_back(size == 1 ? indexConstant(b, 0) : loopIndex(b, loop));
  atHeads(indices) = atHeads(indices) / groupSize;
  return extract(b, rhs.operand, indices);
}

SmallVector<Value> MatmulOp::decompose(Builder &b) {
  int64_t rank = getType().getRank();
  Indexed lhs(getLhs(), loopsOf(getResult())),
      rhs(getRhs(), loopsOf(getResult()));
  lhs.loops.back() = atRows(rhs.loops) = rank;
  if (getTransposeRhs())
    std::swap(atRows(rhs.loops), rhs.loops.back());

  SmallVector<Indexed> inputs = {lhs};
  Expr groupSize;
  if (getGrouped()) {
    Expr heads = max(sizeOf(b, {getRhs(), kHeads}), 1);
    groupSize = sizeOf(b, {getLhs(), kHeads}) / heads;
  } else {
    inputs.push_back(rhs);
  }
  Type type = getComputeType(*this);
  Value sums = mapTensors(
      b, inputs, fillAlong(b, getResult(), loopsOf(getResult()), type, 0),
      [&](Elements x) {
        Expr left = x[0].to(type), sum = x.back();
        Expr right = getGrouped() ? readGrouped(b, rhs, groupSize) : x[1];
        Expr term = left * right.to(type);
        // A masked key has no weight, and its value may be NaN.
        if (SoftmaxOp::findBehind(getLhs()))
          term = select(equal(left, 0), 0, term);
        return sum + term;
      });
  if (sums.getType() == getType())
    return {sums};
  return {mapTensors(b, whole(sums), whole(createEmptyLike(b, getResult())),
                     [](Elements x) { return x[0].to(x[1].type()); })};
}

//===----------------------------------------------------------------------===//
// attn.softmax and attn.logsumexp
//===----------------------------------------------------------------------===//

LogicalResult SoftmaxOp::stateShapes(ShapeFacts &facts) {
  // C1
  if (rankOf(getInput()) == 0)
    return emitOpError("needs a dimension to normalise");
  // C2
  if (getSink() && !facts.broadcasts(getSink(), getInput(), 2))
    return emitOpError() << "cannot broadcast the sink's "
                         << toString(shapeOf(getSink())) << " to the batch of "
                         << toString(shapeOf(getInput()));
  return facts.give(formulasOf(getInput()));
}

LogicalResult LogSumExpOp::stateShapes(ShapeFacts &facts) {
  // C1
  if (rankOf(getInput()) == 0)
    return emitOpError("needs a dimension to sum");
  return facts.give(formulasOf(getInput(), 1)); // C2
}

SoftmaxOp SoftmaxOp::findBehind(Value tensor) {
  while (
      isa_and_present<arith::ExtFOp, arith::TruncFOp>(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor.getDefiningOp<SoftmaxOp>();
}

namespace {

/// For each row, what is subtracted from its scores, and the sum of their exps.
struct RowStatistics {
  Indexed shift, sum;
};

} // namespace

static Expr weightOf(Expr score, Expr shift) {
  return exp(score.to(shift.type()) - shift);
}

static RowStatistics summarizeRows(Builder &b, Value scores, Value sink,
                                   Type type) {
  Loops rows = loopsOf(scores);
  rows.pop_back();
  auto fill = [&](double number) {
    return fillAlong(b, scores, rows, type, number);
  };
  auto raise = [&](Elements x) { return max(x[1], x[0].to(type)); };
  auto add = [](Elements x) { return x[2] + weightOf(x[0], x[1]); };

  // Starting from a finite number keeps a row of −inf from giving NaN.
  Indexed shift = fill(type.isF64() ? std::numeric_limits<double>::lowest()
                                    : std::numeric_limits<float>::lowest());
  Indexed sum = fill(0);
  SmallVector<Indexed> logits = {whole(scores)};
  if (sink)
    logits.emplace_back(sink, ArrayRef(rows).drop_back());
  for (const Indexed &logit : logits)
    shift.operand = mapTensors(b, logit, shift, raise);
  for (const Indexed &logit : logits)
    sum.operand = mapTensors(b, {logit, shift}, sum, add);
  return {shift, sum};
}

SmallVector<Value> SoftmaxOp::decompose(Builder &b) {
  Indexed output = destinationFor(b, getResult(), getInput());
  auto [shift, sum] =
      summarizeRows(b, getInput(), getSink(), getComputeType(*this));
  return {
      mapTensors(b, {whole(getInput()), shift, sum}, output, [](Elements x) {
        Expr weight = weightOf(x[0], x[1]) / x[2];
        return select(equal(x[2], 0), 0, weight).to(x[0].type());
      })};
}

SmallVector<Value> LogSumExpOp::decompose(Builder &b) {
  auto [shift, sum] = summarizeRows(b, getInput(), {}, getComputeType(*this));
  return {mapTensors(
      b, {shift, sum}, whole(createEmptyLike(b, getResult())),
      [](Elements x) { return (x[0] + log(x[1])).to(x[2].type()); })};
}

//===----------------------------------------------------------------------===//
// attn.merge
//===----------------------------------------------------------------------===//

LogicalResult MergeOp::stateShapes(ShapeFacts &facts) {
  Value output = getLhs();
  int64_t rank = rankOf(output);
  // C1
  if (rankOf(getLhsLse()) != rank - 1 ||
      !facts.equalLeading(output, getRhs(), rank) ||
      !facts.equalLeading(getLhsLse(), output, rank - 1) ||
      !facts.equalLeading(getRhsLse(), output, rank - 1))
    return emitOpError() << "needs a log-sum-exp for each row of "
                         << toString(shapeOf(output)) << ", not "
                         << toString(shapeOf(getLhsLse()));
  facts.results = {formulasOf(output), formulasOf(output, 1)};
  return success();
}

SmallVector<Value> MergeOp::decompose(Builder &b) {
  Type type = getComputeType(*this);
  Indexed lhsLse = whole(getLhsLse()), rhsLse = whole(getRhsLse());
  // The part's share of the weight. A part that saw no key adds nothing.
  auto weigh = [&](Expr part, Expr own, Expr other) {
    own = own.to(type);
    Expr total = 1 + exp(other.to(type) - own);
    Expr share = part.to(type) / total;
    return select(equal(own, -INFINITY), 0, share);
  };
  Value result =
      mapTensors(b, {whole(getLhs()), lhsLse, whole(getRhs()), rhsLse},
                 whole(createEmptyLike(b, getResult())), [&](Elements x) {
                   Expr left = weigh(x[0], x[1], x[3]);
                   return (left + weigh(x[2], x[3], x[1])).to(x[0].type());
                 });
  Value lse = mapTensors(b, {lhsLse, rhsLse},
                         whole(createEmptyLike(b, getLse())), [&](Elements x) {
                           Expr left = x[0].to(type), right = x[1].to(type);
                           Expr shift = max(left, right);
                           shift = select(equal(shift, -INFINITY), 0, shift);
                           Expr sum = weightOf(left, shift);
                           sum = sum + weightOf(right, shift);
                           return (shift + log(sum)).to(x[0].type());
                         });
  return {result, lse};
}

//===----------------------------------------------------------------------===//
// attn.paged
//===----------------------------------------------------------------------===//

LogicalResult PagedOp::stateShapes(ShapeFacts &facts) {
  Value cache = getCache(), table = getTable();
  // C1
  if (rankOf(cache) != 4 || rankOf(table) != 2)
    return emitOpError() << "needs a cache of [pages, heads, page size, d] and "
                            "a table of [batch, n], not "
                         << toString(shapeOf(cache)) << " and "
                         << toString(shapeOf(table));
  SizeFormula tokens = SizeFormula::product({table, 1}, {cache, 2});
  if (SizeChecks *checks = facts.checks)
    checks->requirePages({cache, 0}, table, tokens.emit(checks->b));
  // C3
  return facts.give(
      {Extent(table, 0), Extent(cache, 1), tokens, Extent(cache, 3)});
}

LogicalResult PagedOp::verify() {
  // C2
  if (getElementTypeOrSelf(getCache()) != getType().getElementType())
    return emitOpError("cannot change the cache's element type");
  return success();
}

SmallVector<Value> PagedOp::decompose(Builder &b) {
  Expr pageSize = sizeOf(b, {getCache(), 2});
  return {
      mapTensors(b, {}, whole(createEmptyLike(b, getResult())), [&](Elements) {
        Expr token = loopIndex(b, 2);
        Expr page = extract(b, getTable(), {loopIndex(b, 0), token / pageSize});
        return extract(b, getCache(),
                       {page.toIndex(), loopIndex(b, 1), token % pageSize,
                        loopIndex(b, 3)});
      })};
}

} // namespace attn
