// The equations of attn.attention_backward, on whole matrices of scores.

#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Lowering/Reference.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {
namespace {

/// One query and one key, within a map over the score matrix.
class Pair {
public:
  /// `x` has the products, the score, dw and the statistics.
  Pair(AttentionBackwardOp op, Elements x, Exprs point);

  /// `term`, or 0 if the pair is hidden.
  Expr counted(Expr term) const { return select(counts, term, 0); }
  Expr getWeight() { return counted(weigh(p)); }
  Expr getProductGradient(unsigned segment);
  Expr inlineDerivative(Value value) {
    return inlineValue(b, op.getDerivative(), value, derivative, readTensor);
  }

private:
  IRMapping bind(Region &region, ArrayRef<Expr> leading);
  Expr inlineYielded(Region &region, ArrayRef<Expr> leading);
  Expr weigh(Expr x) {
    return op.getWeight().empty() ? x : inlineYielded(op.getWeight(), x);
  }

  Builder &b;
  AttentionBackwardOp op;
  Exprs point;
  Expr counts, p, ds;
  IRMapping derivative;
};

/// What a map adds to a sum, and where.
struct Contribution {
  Expr term;
  Exprs indices;
};

class PlainBackward {
public:
  PlainBackward(Builder &b, AttentionBackwardOp op, AttentionOp forward);

  SmallVector<Value> computeResults();

private:
  Value mapPairs(function_ref<Expr(Pair)> body);
  Value multiply(ArrayRef<Value> bySegment, Value rows, bool overQueries);
  Value sumInto(Value gradient, DenseI64ArrayAttr layout, Value matrices,
                double factor);
  Value scatter(Value sum, ArrayRef<Indexed> inputs,
                function_ref<Contribution(Elements, Exprs point)> body);
  Value computeSum(unsigned number);

  Builder &b;
  AttentionBackwardOp op;
  PlainScores plain;
  Value outputGradient;
  /// The inputs of a map over the pairs.
  SmallVector<Indexed> pairs;
};

} // namespace

Pair::Pair(AttentionBackwardOp op, Elements x, Exprs point)
    : b(x.front().builder()), op(op), point(std::move(point)) {
  Exprs leading(x.take_front(op.getProductCount()));
  x = x.drop_front(leading.size());
  Expr score = x[0], dw = x[1];
  if (op.isUnnormalized()) {
    counts = op.getMask().empty() ? constant(b, b.getI1Type(), 1)
                                  : inlineYielded(op.getMask(), {});
    p = score;
    ds = dw;
  } else {
    Expr shift = x[2], sum = x[3], delta = x[4];
    p = exp(score - shift) / sum;
    p = select(equal(score, -INFINITY), 0, p);
    counts = notEqual(p, 0);
    ds = p * (weigh(dw) - delta);
  }
  leading.append({ds, p, dw});
  if (!op.getDerivative().empty())
    derivative = bind(op.getDerivative(), leading);
}

IRMapping Pair::bind(Region &region, ArrayRef<Expr> leading) {
  SmallVector<Value> arguments = unwrap(leading);
  llvm::append_range(arguments, point);
  llvm::append_range(arguments, op.getCaptures());
  IRMapping values;
  values.map(region.getArguments(), arguments);
  return values;
}

Expr Pair::inlineYielded(Region &region, ArrayRef<Expr> leading) {
  IRMapping values = bind(region, leading);
  return inlineValue(b, region, region.front().back().getOperand(0), values,
                     readTensor);
}

Expr Pair::getProductGradient(unsigned segment) {
  Region &region = op.getDerivative();
  return counted(
      region.empty()
          ? ds
          : inlineDerivative(region.front().back().getOperand(segment)));
}

PlainBackward::PlainBackward(Builder &b, AttentionBackwardOp op,
                             AttentionOp forward)
    : b(b), op(op), plain(b, forward) {
  View view(op.getOutputGradient(), op.getOutputLayoutAttr());
  outputGradient = transpose(b, view.tensor, view.layout);
  Value dw = MatmulOp::create(b, plain.scores.getType(), outputGradient,
                              plain.value, /*transpose_rhs=*/true);
  pairs = llvm::map_to_vector(plain.products, whole);
  pairs.append({whole(plain.scores), whole(dw)});
  for (Value statistic : op.getStatistics())
    pairs.push_back(whole(statistic));
}

Value PlainBackward::mapPairs(function_ref<Expr(Pair)> body) {
  Value empty = createEmptyLike(b, plain.scores);
  return mapTensors(b, pairs, whole(empty), [&](Elements x) {
    return body({op, x, getPoint(b, empty)});
  });
}

/// Sums `rows` over the keys or over the queries. A factor of 0 adds nothing,
/// whatever the row holds. Each segment of the columns has its own factors.
Value PlainBackward::multiply(ArrayRef<Value> bySegment, Value rows,
                              bool overQueries) {
  int64_t rank = op.getRank(), column = rank;
  Exprs sizes = sizesOf(b, plain.scores);
  if (overQueries)
    atRows(sizes) = atColumns(sizes);
  atColumns(sizes) = sizeOf(b, {rows, kColumns});
  Indexed right = whole(rows), output = whole(fillFloats(b, sizes, 0));
  atRows(overQueries ? output.loops : right.loops) = rank - 1;
  atColumns(right.loops) = atColumns(output.loops) = column;
  SmallVector<Indexed> inputs = llvm::map_to_vector(bySegment, whole);
  inputs.push_back(right);
  return mapTensors(b, inputs, output, [&](Elements x) {
    Expr factor = x[0];
    int64_t begin = 0;
    for (size_t i = 1; i < bySegment.size(); ++i) {
      begin += (*op.getSegments())[i - 1];
      factor = select(loopIndex(b, column) >= begin, x[i], factor);
    }
    Expr term = factor * x[bySegment.size()].toF32();
    return x.back() + select(equal(factor, 0), 0, term);
  });
}

/// A scatter, as SparseReductions.h spells it.
Value PlainBackward::scatter(
    Value sum, ArrayRef<Indexed> inputs,
    function_ref<Contribution(Elements, Exprs point)> body) {
  Exprs sizes = sizesOf(b, sum);
  Indexed output = whole(sum);
  for (int64_t &loop : output.loops)
    loop += op.getRank();
  return mapTensors(b, inputs, output, [&](Elements x) {
    auto [term, indices] = body(x, getPoint(b, plain.scores));
    Expr isHere = constant(b, b.getI1Type(), 1);
    for (auto [index, size, loop] : llvm::zip(indices, sizes, output.loops)) {
      Expr clamped = clamp(index.toIndex(), 0, size - 1);
      isHere = isHere & equal(clamped, loopIndex(b, loop));
    }
    return select(isHere, x.back() + term, x.back());
  });
}

/// Adds up the matrices that share one of an operand's.
Value PlainBackward::sumInto(Value gradient, DenseI64ArrayAttr layout,
                             Value matrices, double factor) {
  View view(gradient, layout);
  Exprs own = applyPermutation(sizesOf(b, gradient), view.layout);
  Exprs all = sizesOf(b, matrices);
  Value sum = scatter(fillFloats(b, own, 0), whole(matrices),
                      [&](Elements x, ArrayRef<Expr> point) {
                        Exprs indices;
                        for (auto [coordinate, count, size] : llvm::zip_equal(
                                 point.take_back(own.size()),
                                 ArrayRef(all).take_back(own.size()), own))
                          indices.push_back(coordinate * size / count);
                        return Contribution{x[0] * factor, indices};
                      });
  return transpose(b, sum, invertPermutationVector(view.layout));
}

Value PlainBackward::computeSum(unsigned number) {
  Value sum = fillFloats(b, sizesOf(b, op.getSums()[number]), 0);
  for (AccumulateOp add : op.getDerivative().getOps<AccumulateOp>())
    if (add.getSum() == number)
      sum = scatter(sum, pairs, [&](Elements x, Exprs point) {
        Pair pair(op, x, std::move(point));
        Contribution part = {
            pair.counted(pair.inlineDerivative(add.getTerm()))};
        for (Value index : add.getIndices())
          part.indices.push_back(pair.inlineDerivative(index));
        return part;
      });
  return sum;
}

SmallVector<Value> PlainBackward::computeResults() {
  SmallVector<Value> dx, results;
  for (unsigned i : llvm::seq(op.getProductCount()))
    dx.push_back(
        mapPairs([&](Pair pair) { return pair.getProductGradient(i); }));
  double scale = op.getScale().convertToDouble();
  if (Value dq = op.getQueryGradient())
    results.push_back(sumInto(dq, op.getQueryLayoutAttr(),
                              multiply(dx, plain.key, false), scale));
  if (Value dk = op.getKeyGradient())
    results.push_back(sumInto(dk, op.getKeyLayoutAttr(),
                              multiply(dx, plain.query, true), scale));
  if (Value dv = op.getValueGradient()) {
    Value weights = mapPairs([](Pair pair) { return pair.getWeight(); });
    results.push_back(sumInto(dv, op.getValueLayoutAttr(),
                              multiply(weights, outputGradient, true), 1));
  }
  for (unsigned number : llvm::seq(op.getSums().size()))
    results.push_back(computeSum(number));
  return results;
}

void expandBackward(AttentionBackwardOp op) {
  Builder b(op.getLoc(), op);
  SmallVector<Value> results =
      PlainBackward(b, op, *op.createForward()).computeResults();
  replaceByGraph(b, op, results);
}

} // namespace attn
