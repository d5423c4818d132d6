// A thread takes one element of the output. In a second kernel, one takes the
// history of a channel, so the two states may be the same memory.

#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Emit/RowEpilogue.h"
#include "lib/Emit/Tasks.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

class Convolution {
public:
  explicit Convolution(ConvolveOp op)
      : op(op), b(op.getLoc(), op), sizes(sizesOf(b, op.getInput())),
        tokens(sizes[op.getTokens().dimension]),
        sequences(op.getSequences() ? sizeOf(b, {op.getSequences(), 0}) - 1
                                    : tokens.like(1)) {}

  void emitOutput();
  void emitFinalState();

private:
  /// The first token of a sequence, or with `next`, of the one after it.
  Expr boundary(ArrayRef<Expr> batch, bool next);
  Expr findSequence(Expr token);
  Expr sample(ArrayRef<Expr> batch, Expr channel, Expr token, Expr begin);

  ConvolveOp op;
  Builder b;
  Exprs sizes;
  Expr tokens, sequences;
};

} // namespace

Expr Convolution::boundary(ArrayRef<Expr> batch, bool next) {
  if (!op.getSequences())
    return next ? tokens : tokens.like(0);
  Expr given = load(op.getSequences(), next ? batch[0] + 1 : batch[0]);
  return clamp(given.toIndex(), 0, tokens);
}

Expr Convolution::findSequence(Expr token) {
  Expr low = token.like(0), high = sequences - 1;
  whileLoop(
      b, {low, high}, [&] { return low < high; },
      [&] {
        Expr middle = (low + high + 1) / 2;
        Expr hasBegun = boundary(middle, /*next=*/false) <= token;
        low = select(hasBegun, middle, low);
        high = select(hasBegun, high, middle - 1);
      });
  return low;
}

/// `batch` is that of the state, which holds the tokens before `begin`.
Expr Convolution::sample(ArrayRef<Expr> batch, Expr channel, Expr token,
                         Expr begin) {
  Expr element = f32Constant(b, 0);
  Exprs at(batch);
  at.append(2, channel);
  auto fromInput = [&] {
    Exprs own = at;
    if (op.getSequences())
      own[0] = token.like(0);
    own[op.getTokens().dimension] = token;
    element = load(op.getInput(), own).toF32();
  };
  ifThen(token >= begin, element, fromInput, [&] {
    if (!op.getState() || op.getHistory() == 0)
      return;
    at.back() = max(token - begin + op.getHistory(), 0);
    element = load(op.getState(), at).toF32();
  });
  return element;
}

void Convolution::emitOutput() {
  Expr count = select(sequences > 0, product(sizes), 0);
  forEachTask(count, [&](Expr task) {
    Exprs point = delinearize(task, sizes), batch(ArrayRef(point).drop_back(2));
    Expr token = point[op.getTokens().dimension];
    Expr channel = point[op.getChannels().dimension];
    if (op.getSequences())
      batch[0] = findSequence(token);
    Expr begin = boundary(batch, /*next=*/false);
    Expr sum =
        op.getBias() ? load(op.getBias(), channel).toF32() : f32Constant(b, 0);
    forLoop(b, 0, op.getTaps(), 1, sum, [&](Expr tap) {
      Expr weight = load(op.getWeight(), {channel, tap}).toF32();
      Expr earlier = token + tap * op.getDilation() - op.getHistory();
      sum = fma(weight, sample(batch, channel, earlier, begin), sum);
    });
    RowEpilogue epilogue(op.getEpilogue(), op.getCaptures());
    if (epilogue.hasSecondPart())
      sum = epilogue.inlineSecondPart(sum, ArrayRef(point).drop_back(),
                                      point.back());
    store(sum.to(getElementTypeOrSelf(op.getOutput())), op.getOutput(), point);
  });
}

/// No slot is read after it is written, since each takes a later token.
void Convolution::emitFinalState() {
  Value state = op.getFinalState();
  Exprs counts = sizesOf(b, state);
  counts.pop_back();
  forEachTask(product(counts), [&](Expr task) {
    Exprs line = delinearize(task, counts);
    ArrayRef<Expr> batch = ArrayRef(line).drop_back();
    Expr begin = boundary(batch, /*next=*/false);
    Expr first = max(boundary(batch, /*next=*/true), begin) - op.getHistory();
    forLoop(b, 0, op.getHistory(), 1, {}, [&](Expr slot) {
      Expr element = sample(batch, line.back(), first + slot, begin);
      Exprs at = line;
      at.push_back(slot);
      store(element.to(getElementTypeOrSelf(state)), state, at);
    });
  });
}

void replaceWithTasks(ConvolveOp op) {
  Convolution convolution(op);
  convolution.emitOutput();
  if (op.getFinalState() && op.getHistory() > 0)
    convolution.emitFinalState();
  op.erase();
}

} // namespace attn::nvgpu
