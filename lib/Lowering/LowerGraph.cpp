// Lowers what did not fuse to linalg, one op at a time. In f64 this is also the
// reference, so it is deliberately plain.

#include "attn/Passes.h"
#include "lib/Checks/Hazards.h"
#include "lib/Emit/MapTensors.h"
#include "lib/Fusion/ExpandLayers.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Lowering/LowerLayerGraph.h"
#include "lib/Lowering/LowerRetentionGraph.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"

namespace attn {
#define GEN_PASS_DEF_LOWERGRAPHPASS
#include "attn/Passes.h.inc"

using namespace mlir;
using Elements = ArrayRef<Expr>;

static Value emptyLike(Builder &b, Value tensor) {
  return createEmpty(b, tensor.getType(), sizesOf(b, tensor));
}

/// A tensor with the first `rank` dimensions of `model`, full of `number`.
static Value fillLike(Builder &b, Value model, size_t rank, Type element,
                      double number) {
  auto type = RankedTensorType::get(
      cast<ShapedType>(model.getType()).getShape().take_front(rank), element);
  Value empty =
      createEmpty(b, type, ArrayRef<Expr>(sizesOf(b, model)).take_front(rank));
  return linalg::FillOp::create(b, constant(b, element, number).value(), empty)
      .getResult(0);
}

/// The destination of an op that maps `input` to `result`. Reusing the input
/// lets a chain that ends in returned weights run in the result's own buffer.
static Value destinationFor(Builder &b, Value result, Value input) {
  auto isRealUse = [](Operation *user) { return !isa<tensor::DimOp>(user); };
  Operation *producer = input.getDefiningOp();
  if (producer && input.getType() == result.getType() &&
      (isa<AttnDialect>(producer->getDialect()) ||
       isa<linalg::LinalgOp>(producer) || isElementwiseOnTensors(producer)) &&
      llvm::count_if(input.getUsers(), isRealUse) == 1)
    return input;
  return emptyLike(b, result);
}

static Value extract(Builder &b, Value tensor, ArrayRef<Expr> indices) {
  return tensor::ExtractOp::create(b, tensor, unwrap(indices));
}

/// The element of a grouped product's right side, whose head is no affine
/// function of the loops.
static Expr readGrouped(Builder &b, const Indexed &rhs, Expr groupSize) {
  ArrayRef<int64_t> shape = cast<ShapedType>(rhs.operand.getType()).getShape();
  Exprs indices;
  for (auto [size, loop] :
       llvm::zip(shape, ArrayRef(rhs.loops).take_back(shape.size())))
    indices.push_back(size == 1 ? indexConstant(b, 0) : loopIndex(b, loop));
  indices.end()[-3] = indices.end()[-3] / groupSize;
  return {b, extract(b, rhs.operand, indices)};
}

static Value lower(Builder &b, MatmulOp op) {
  int64_t rank = op.getType().getRank();
  Indexed lhs(op.getLhs(), loopsOf(op)), rhs(op.getRhs(), loopsOf(op));
  lhs.loops.back() = rhs.loops.end()[-2] = rank;
  if (op.getTransposeRhs())
    std::swap(rhs.loops.end()[-2], rhs.loops.back());

  SmallVector<Indexed> inputs = {lhs};
  Expr groupSize;
  if (op.getGrouped()) {
    Expr heads = max(sizeOf(b, {op.getRhs(), -3}), 1);
    groupSize = sizeOf(b, {op.getLhs(), -3}) / heads;
  } else {
    inputs.push_back(rhs);
  }
  Type type = getComputeType(op);
  Value sums = mapTensors(
      b, inputs, whole(fillLike(b, op, rank, type, 0)), [&](Elements x) {
        Expr left = x[0].to(type), sum = x.back();
        Expr right = op.getGrouped() ? readGrouped(b, rhs, groupSize) : x[1];
        Expr term = left * right.to(type);
        // A masked key has no weight, and its value may be NaN.
        if (isWeights(op.getLhs()))
          term = select(equal(left, 0), 0, term);
        return sum + term;
      });
  if (sums.getType() == op.getType())
    return sums;
  return mapTensors(b, whole(sums), whole(emptyLike(b, op)),
                    [](Elements x) { return x[0].to(x[1].type()); });
}

static Value lower(Builder &b, ScaleOp op) {
  Type type = getComputeType(op);
  Expr factor = op.getFactor()
                    ? Expr(b, op.getFactor()).to(type)
                    : constant(b, type, op.getConstant()->convertToDouble());
  return mapTensors(
      b, whole(op.getInput()), whole(destinationFor(b, op, op.getInput())),
      [&](Elements x) { return (x[0].to(type) * factor).to(x[0].type()); });
}

static Value lower(Builder &b, MaskOp op) {
  Indexed scores = whole(op.getInput());
  Indexed output = whole(destinationFor(b, op, op.getInput()));
  if (!op.isCausal())
    return mapTensors(b, {scores, {op.getRule(), scores.loops}}, output,
                      [&](Elements x) {
                        if (op.isBoolean())
                          return select(x[1], x[0], -INFINITY);
                        Expr sum = x[0] + x[1].to(x[0].type());
                        return select(equal(x[1], -INFINITY), -INFINITY, sum);
                      });

  Expr offset = op.getRule() ? Expr(b, op.getRule()) : indexConstant(b, 0);
  if (op.getAlignment() == Alignment::BottomRight) {
    Exprs sizes = sizesOf(b, op.getInput());
    offset = sizes.back() - sizes.end()[-2];
  }
  return mapTensors(b, scores, output, [&](Elements x) {
    Expr query = loopIndex(b, scores.loops.end()[-2]);
    Expr key = loopIndex(b, scores.loops.back());
    return select(key - query <= offset, x[0], -INFINITY);
  });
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
    return Indexed(fillLike(b, scores, rows.size(), type, number), rows);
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

static Value lower(Builder &b, SoftmaxOp op) {
  Indexed output = whole(destinationFor(b, op, op.getInput()));
  auto [shift, sum] =
      summarizeRows(b, op.getInput(), op.getSink(), getComputeType(op));
  return mapTensors(b, {whole(op.getInput()), shift, sum}, output,
                    [](Elements x) {
                      Expr weight = weightOf(x[0], x[1]) / x[2];
                      return select(equal(x[2], 0), 0, weight).to(x[0].type());
                    });
}

static Value lower(Builder &b, LogSumExpOp op) {
  auto [shift, sum] = summarizeRows(b, op.getInput(), {}, getComputeType(op));
  return mapTensors(b, {shift, sum}, whole(emptyLike(b, op)), [](Elements x) {
    return (x[0] + log(x[1])).to(x[2].type());
  });
}

static SmallVector<Value> lower(Builder &b, MergeOp op) {
  Type type = getComputeType(op);
  Indexed lhsLse = whole(op.getLhsLse()), rhsLse = whole(op.getRhsLse());
  // The part's share of the weight. A part that saw no key adds nothing.
  auto weigh = [&](Expr part, Expr own, Expr other) {
    own = own.to(type);
    Expr total = 1 + exp(other.to(type) - own);
    Expr share = part.to(type) / total;
    return select(equal(own, -INFINITY), 0, share);
  };
  Value result =
      mapTensors(b, {whole(op.getLhs()), lhsLse, whole(op.getRhs()), rhsLse},
                 whole(emptyLike(b, op.getResult())), [&](Elements x) {
                   Expr left = weigh(x[0], x[1], x[3]);
                   return (left + weigh(x[2], x[3], x[1])).to(x[0].type());
                 });
  Value lse = mapTensors(b, {lhsLse, rhsLse}, whole(emptyLike(b, op.getLse())),
                         [&](Elements x) {
                           Expr left = x[0].to(type), right = x[1].to(type);
                           Expr shift = max(left, right);
                           shift = select(equal(shift, -INFINITY), 0, shift);
                           Expr sum = weightOf(left, shift);
                           sum = sum + weightOf(right, shift);
                           return (shift + log(sum)).to(x[0].type());
                         });
  return {result, lse};
}

static Value lower(Builder &b, PagedOp op) {
  Expr pageSize = sizeOf(b, {op.getCache(), 2});
  return mapTensors(b, {}, whole(emptyLike(b, op)), [&](Elements) {
    Expr token = loopIndex(b, 2);
    Expr page(b,
              extract(b, op.getTable(), {loopIndex(b, 0), token / pageSize}));
    return Expr(b, extract(b, op.getCache(),
                           {page.toIndex(), loopIndex(b, 1), token % pageSize,
                            loopIndex(b, 3)}));
  });
}

static Value lowerElementwise(Builder &b, Operation *op) {
  Value result = op->getResult(0);
  SmallVector<Indexed> inputs;
  for (Value operand : op->getOperands())
    inputs.emplace_back(operand, loopsOf(result));
  Value scores = op->getOperand(isa<arith::SelectOp>(op) ? 1 : 0);
  return mapTensors(
      b, inputs, whole(destinationFor(b, result, scores)), [&](Elements x) {
        Operation *scalar =
            clone(b, op, getElementTypeOrSelf(result), unwrap(x.drop_back()));
        return Expr(b, scalar->getResult(0));
      });
}

static void lowerOp(Operation *op) {
  Builder b(op->getLoc(), op->getNextNode());
  SmallVector<Value> results;
  TypeSwitch<Operation *>(op)
      .Case<MatmulOp, ScaleOp, MaskOp, SoftmaxOp, LogSumExpOp, PagedOp>(
          [&](auto typed) { results = {lower(b, typed)}; })
      .Case<DecayOp, ReadStateOp, UpdateStateOp, GroupNormOp>(
          [&](auto typed) { results = {lowerRetentionOp(b, typed)}; })
      .Case([&](MergeOp merge) { results = lower(b, merge); })
      .Case([&](RotateOp rotate) { results = {lowerRotation(b, rotate)}; })
      .Case([&](AppendOp append) { results = {lowerAppend(b, append)}; })
      .Default([&](Operation *) { results = {lowerElementwise(b, op)}; });
  // Destinations ask the op for its sizes, so it stays until they are resolved.
  op->replaceUsesWithIf(results, [](OpOperand &use) {
    return !isa<tensor::DimOp>(use.getOwner());
  });
}

/// An index out of range is checked apart, and the read must still be safe.
static void clampIndices(tensor::ExtractOp op) {
  Builder b(op.getLoc(), op);
  for (auto [index, size] :
       llvm::zip_equal(op.getIndicesMutable(), sizesOf(b, op.getTensor())))
    index.set(clamp(Expr(b, index.get()), 0, size - 1));
}

namespace {

struct LowerGraphPass : impl::LowerGraphPassBase<LowerGraphPass> {
  void runOnOperation() override {
    Scope scope(getOperation());
    expandLayerOps(scope);
    SmallVector<Operation *> ops;
    llvm::for_each(scope.getOps(), [&](Operation *op) {
      if (isa<MatmulOp, ScaleOp, MaskOp, SoftmaxOp, LogSumExpOp, MergeOp,
              PagedOp, RotateOp, AppendOp>(op) ||
          isa<DecayOp, ReadStateOp, UpdateStateOp, GroupNormOp>(op) ||
          isElementwiseOnTensors(op))
        ops.push_back(op);
    });
    // Users first, so that each op still sees what produces its operands.
    for (Operation *op : llvm::reverse(ops))
      lowerOp(op);
    for (Operation *op : scope.getOps())
      if (auto extract = dyn_cast<tensor::ExtractOp>(op))
        clampIndices(extract);
    resolveSizes(scope);
    llvm::for_each(scope.getOps(), makeTotal);
  }
};

} // namespace
} // namespace attn
