// The rule of the short convolution. Its plain spelling reads the input by
// computed indices, whose transpose would be a slow scatter.

#include "dialect/RecurrenceOps.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/TokenLoop.h"
#include "lib/Emit/Expr.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {
namespace {

/// One channel of one sequence. The tokens before `begin` are its state.
struct Line {
  /// With the sequence first, if there are several.
  Exprs batch;
  Expr channel, begin, end;
};

class ConvolutionRule {
public:
  ConvolutionRule(CausalConvOp op, Adjoints &adjoints)
      : op(op), adjoints(adjoints), b(adjoints.b), type(getComputeType(op)),
        tokens(sizeOf(b, op.getTokens())), dY(adjoints.of(op.getResult())),
        dF(op.getHistory() > 0 ? adjoints.of(op.getFinalState()) : Value()),
        owners(op.getSequences() ? findOwners(b, op.getSequences(), tokens)
                                 : Value()) {}

  void run();

private:
  Line lineOf(Exprs batch, Expr channel);
  Line lineThrough(ArrayRef<Expr> point);
  Expr readTokens(Value tensor, const Line &line, Expr token);
  Expr readHistory(Value state, const Line &line, Expr slot);
  Expr pullFromOutput(const Line &line, Expr token);
  Expr pullFromState(const Line &line, Expr token);
  void addInputGradient();
  void addStateGradient();
  void addWeightGradients();

  CausalConvOp op;
  Adjoints &adjoints;
  Builder &b;
  Type type;
  Expr tokens;
  /// The cotangents of the output and of the final state. Either may be null.
  Value dY, dF;
  Value owners;
};

} // namespace

Line ConvolutionRule::lineOf(Exprs batch, Expr channel) {
  if (!owners)
    return {batch, channel, tokens.like(0), tokens};
  auto boundary = [&](Expr sequence) {
    return clamp(extract(b, op.getSequences(), sequence).toIndex(), 0, tokens);
  };
  return {batch, channel, boundary(batch[0]), boundary(batch[0] + 1)};
}

/// Given the coordinates of an element of the input.
Line ConvolutionRule::lineThrough(ArrayRef<Expr> point) {
  Exprs batch(point.drop_back(2));
  if (owners)
    batch[0] = clamp(extract(b, owners, point[op.getTokens().dimension]), 0,
                     sizeOf(b, {op.getSequences(), 0}) - 2);
  return lineOf(batch, point[op.getChannels().dimension]);
}

/// 0 outside the line. There must be a token.
Expr ConvolutionRule::readTokens(Value tensor, const Line &line, Expr token) {
  Exprs at = line.batch;
  if (owners)
    at[0] = token.like(0);
  at.append(2, line.channel);
  at[op.getTokens().dimension] = clamp(token, 0, tokens - 1);
  Expr element = extract(b, tensor, at).to(type), isAfter = token >= line.begin;
  return select(isAfter & (token < line.end), element, 0);
}

/// 0 outside the state.
Expr ConvolutionRule::readHistory(Value state, const Line &line, Expr slot) {
  Exprs at = line.batch;
  at.append({line.channel, clamp(slot, 0, op.getHistory() - 1)});
  Expr element = extract(b, state, at).to(type);
  return select(equal(at.back(), slot), element, 0);
}

Expr ConvolutionRule::pullFromOutput(const Line &line, Expr token) {
  Expr sum = constant(b, type, 0);
  for (int64_t tap = 0; dY && tap < op.getTaps(); ++tap) {
    Expr weight =
        extract(b, op.getWeight(), {line.channel, token.like(0) + tap});
    Expr later = token + op.getHistory() - tap * op.getDilation();
    weight = weight.to(type);
    sum = fma(weight, readTokens(dY, line, later), sum);
  }
  return sum;
}

Expr ConvolutionRule::pullFromState(const Line &line, Expr token) {
  return dF ? readHistory(dF, line, token - line.end + op.getHistory())
            : constant(b, type, 0);
}

void ConvolutionRule::addInputGradient() {
  Value gradient = createEmptyLike(b, op.getInput());
  adjoints.add(op.getInput(),
               mapTensors(b, {}, whole(gradient), [&](Elements x) {
                 Exprs point = getPoint(b, gradient);
                 Line line = lineThrough(point);
                 Expr token = point[op.getTokens().dimension];
                 Expr sum = pullFromOutput(line, token);
                 return (sum + pullFromState(line, token)).to(x[0].type());
               }));
}

void ConvolutionRule::addStateGradient() {
  Value gradient = createEmptyLike(b, op.getState());
  adjoints.add(
      op.getState(), mapTensors(b, {}, whole(gradient), [&](Elements x) {
        Exprs batch = getPoint(b, gradient);
        Expr slot = batch.pop_back_val(), channel = batch.pop_back_val();
        Line line = lineOf(batch, channel);
        Expr token = line.begin + slot - op.getHistory();
        Expr sum = pullFromState(line, token);
        ifThen(tokens > 0, sum,
               [&] { sum = sum + pullFromOutput(line, token); });
        return sum.to(x[0].type());
      }));
}

void ConvolutionRule::addWeightGradients() {
  int64_t rank = rankOf(dY), channels = op.getChannels().dimension;
  Type sumType = getSumType(type, ShapedType::kDynamic);
  if (Value bias = op.getBias(); bias && adjoints.wants(bias))
    adjoints.add(
        bias,
        mapTensors(b, whole(dY), {createZeros(b, bias, sumType), channels},
                   [&](Elements x) { return x[1] + x[0].to(sumType); }));
  if (!adjoints.wants(op.getWeight()))
    return;

  // The taps are the first loop, so that the last runs along memory.
  auto loops = llvm::to_vector(llvm::seq<int64_t>(1, rank + 1));
  Value zeros = fillAlong(b, op.getWeight(), {1, 0}, sumType, 0).operand;
  Value sums = mapTensors(
      b, Indexed(dY, loops), {zeros, {0, channels + 1}}, [&](Elements x) {
        auto point = llvm::map_to_vector(
            loops, [&](int64_t loop) { return loopIndex(b, loop); });
        Line line = lineThrough(point);
        Expr token = point[op.getTokens().dimension] - op.getHistory();
        token = token + loopIndex(b, 0) * op.getDilation();
        Expr input = readTokens(op.getInput(), line, token);
        if (op.getState() && op.getHistory() > 0)
          input = input + readHistory(op.getState(), line,
                                      token - line.begin + op.getHistory());
        return x[1] + (x[0].to(type) * input).to(sumType);
      });
  adjoints.add(op.getWeight(), transpose(b, sums, {1, 0}));
}

void ConvolutionRule::run() {
  if (adjoints.wants(op.getInput()))
    addInputGradient();
  if (op.getState() && adjoints.wants(op.getState()))
    addStateGradient();
  if (dY)
    addWeightGradients();
}

static LogicalResult convolution(CausalConvOp op, Adjoints &adjoints) {
  ConvolutionRule(op, adjoints).run();
  return success();
}

void attachConvolutionRule(MLIRContext *context) {
  attachRule<convolution, CausalConvOp>(context);
}

} // namespace attn
