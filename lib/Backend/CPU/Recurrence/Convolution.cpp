// A task takes a block of channels along one whole sequence. It reads its part
// of the state before it writes that, so the two states may be the same memory.

#include "lib/Backend/CPU/Recurrence/Convolution.h"

#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/CPU/Tables.h"
#include "lib/Emit/MoveToBuffers.h"
#include "lib/Emit/RowEpilogue.h"
#include "lib/Emit/Tasks.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// The channels of a task, and the tokens of one channel that it takes at once.
constexpr int64_t block = 512;

/// One matrix of an operand, as [channels, tokens] whatever its layout.
class Plane {
public:
  Plane(Builder &b, Value operand, ArrayRef<Expr> batch, bool channelsLast,
        const Simd &simd)
      : memory(b, operand), simd(simd) {
    memory.offset = memory.offsetOf(batch);
    memory.strides.erase(memory.strides.begin(),
                         memory.strides.begin() + batch.size());
    if (channelsLast)
      std::ranges::reverse(memory.strides);
  }

  /// `count` elements from a corner on, across the channels or along the
  /// tokens.
  struct Run {
    Exprs corner;
    size_t dimension;
    Expr count;
  };

  void load(const Run &run, function_ref<void(Expr at, Expr x)> take) const {
    Builder &b = run.count.builder();
    forLoop(b, 0, run.count, simd.lanes, {}, [&](Expr at) {
      Expr x = floatVector(b, simd.lanes, 0);
      visit(run, at, x, [&](const Matrix &matrix, Expr start) {
        x = matrix.load(start, at.like(0));
      });
      take(at, x);
    });
  }
  void store(const Run &run, function_ref<Expr(Expr at)> give) const {
    forLoop(run.count.builder(), 0, run.count, simd.lanes, {}, [&](Expr at) {
      Expr x = give(at);
      visit(run, at, {}, [&](const Matrix &matrix, Expr start) {
        matrix.store(x, start, at.like(0));
      });
    });
  }
  void prefetch(const Run &run) const {
    matrixOf(run).prefetch(memory.offsetOf(run.corner));
  }
  Expr element(ArrayRef<Expr> point) const {
    return matrixOf({{}, 0, memory.offset.like(1)})
        .flat.load({memory.offsetOf(point)})
        .toF32();
  }

private:
  Matrix matrixOf(const Run &run) const {
    Strided row = memory;
    row.sizes = {run.count};
    row.strides = {memory.strides[run.dimension]};
    return {row, simd};
  }

  /// One vector of a run. Where it is known to be whole, a strided one needs no
  /// loop over its lanes.
  void visit(const Run &run, Expr at, const Carried &carried,
             function_ref<void(const Matrix &, Expr start)> body) const {
    Expr start =
        memory.offsetOf(run.corner) + at * memory.strides[run.dimension];
    auto take = [&](Expr count) {
      body(matrixOf({{}, run.dimension, count}), start);
    };
    Expr rest = run.count - at;
    ifThen(
        rest >= simd.lanes, carried, [&] { take(rest.like(simd.lanes)); },
        [&] { take(rest); });
  }

  Strided memory;
  Simd simd;
};

class ConvolutionTask {
public:
  /// `batch` holds the coordinates of the state.
  ConvolutionTask(Builder &b, ConvolveOp op, const Simd &simd,
                  ArrayRef<Expr> batch, Expr firstChannel);

  void emit() const {
    // Few tokens would leave most lanes idle.
    ifThen(
        op.getChannelsLast() ? constant(b, b.getI1Type(), 1)
                             : end - begin < 2 * lanes,
        {}, [&] { passTokens(); }, [&] { passChannels(); });
  }

private:
  void passTokens() const;
  void passChannels() const;
  Expr finish(Expr sums, Expr channel, Expr token) const;
  Buffer scratch(ArrayRef<Term> shape) const {
    return Buffer::scratch(b, b.getF32Type(), shape);
  }

  Builder &b;
  mutable ConvolveOp op;
  int64_t lanes, taps, dilation, history;
  /// The batch coordinates of the input and the output.
  Exprs own;
  Expr zero, begin, end, firstChannel, channels;
  std::optional<Plane> input, output, weight, bias, before, after;
};

} // namespace

ConvolutionTask::ConvolutionTask(Builder &b, ConvolveOp op, const Simd &simd,
                                 ArrayRef<Expr> batch, Expr firstChannel)
    : b(b), op(op), lanes(simd.lanes), taps(op.getTaps()),
      dilation(op.getDilationAttr().getInt()), history(op.getHistory()),
      own(batch), zero(indexConstant(b, 0)), begin(zero),
      end(sizeOf(b, op.getTokens())), firstChannel(firstChannel),
      channels(min(sizeOf(b, op.getChannels()) - firstChannel, block)) {
  if (Value sequences = op.getSequences()) {
    begin = clamp(load(sequences, batch[0]).toIndex(), 0, end);
    end = clamp(load(sequences, batch[0] + 1).toIndex(), begin, end);
    own[0] = zero;
  }
  auto plane = [&](Value operand, ArrayRef<Expr> at,
                   bool channelsLast = false) {
    return operand ? std::optional(Plane(b, operand, at, channelsLast, simd))
                   : std::nullopt;
  };
  input = plane(op.getInput(), own, op.getChannelsLast());
  output = plane(op.getOutput(), own, op.getChannelsLast());
  weight = plane(op.getWeight(), {});
  bias = plane(op.getBias(), {});
  before = plane(op.getState(), batch);
  after = plane(op.getFinalState(), batch);
}

/// Either coordinate may be a vector.
Expr ConvolutionTask::finish(Expr sums, Expr channel, Expr token) const {
  RowEpilogue epilogue(op.getEpilogue(), op.getCaptures());
  if (!epilogue.hasSecondPart())
    return sums;
  Exprs row = own;
  row.push_back(op.getChannelsLast() ? token : channel);
  return epilogue.inlineSecondPart(sums, row,
                                   op.getChannelsLast() ? channel : token,
                                   ColumnLanesReader{lanes});
}

/// The channels lie along the lanes, and the last tokens in a ring.
void ConvolutionTask::passTokens() const {
  constexpr int64_t prefetchedTokens = 2;
  Buffer ring = scratch({history + 1, block}),
         weights = scratch({taps + 1, block});
  auto across = [&](Expr token) {
    return Plane::Run{{firstChannel, token}, 0, channels};
  };
  auto copy = [&](const std::optional<Plane> &from, const Plane::Run &run,
                  const Buffer &to, Term row) {
    auto put = [&](Expr at, Expr x) { to.store(x, {row, at}); };
    if (from)
      return from->load(run, put);
    forLoop(b, 0, channels, lanes, {},
            [&](Expr at) { put(at, floatVector(b, lanes, 0)); });
  };
  forLoop(b, 0, taps, 1, {},
          [&](Expr tap) { copy(weight, across(tap), weights, tap); });
  copy(bias, {{firstChannel}, 0, channels}, weights, taps);
  forLoop(b, 0, history, 1, {},
          [&](Expr slot) { copy(before, across(slot), ring, slot); });

  auto slotOf = [&](Expr token, Term tap) {
    return (token - begin + tap) % (history + 1);
  };
  forLoop(b, begin, end, 1, {}, [&](Expr token) {
    ifThen(token + prefetchedTokens < end, {}, [&] {
      input->prefetch(across(token + prefetchedTokens));
      output->prefetch(across(token + prefetchedTokens));
    });
    copy(input, across(token), ring, slotOf(token, history));
    output->store(across(token), [&](Expr at) {
      Expr sum = weights.load({taps, at}, lanes);
      for (int64_t tap : llvm::seq(taps)) {
        Expr x = ring.load({slotOf(token, tap * dilation), at}, lanes);
        sum = fma(x, weights.load({tap, at}, lanes), sum);
      }
      return finish(sum, laneNumbers(b, lanes).toIndex() + (firstChannel + at),
                    token);
    });
  });
  if (after)
    forLoop(b, 0, history, 1, {}, [&](Expr slot) {
      after->store(across(slot), [&](Expr at) {
        return ring.load({slotOf(end, slot), at}, lanes);
      });
    });
}

/// The tokens lie along the lanes, behind their history in a line.
void ConvolutionTask::passChannels() const {
  Buffer line = scratch({history + block + lanes});
  forLoop(b, firstChannel, firstChannel + channels, 1, {}, [&](Expr channel) {
    Plane::Run past = {{channel, zero}, 1, zero + history};
    Exprs weights;
    for (int64_t tap : llvm::seq(taps))
      weights.push_back(weight->element({channel, zero + tap}));
    Expr constant = bias ? bias->element(channel) : f32Constant(b, 0);
    forLoop(b, 0, history, 1, {}, [&](Expr slot) {
      line.store(before ? before->element({channel, slot}) : f32Constant(b, 0),
                 {slot});
    });

    forLoop(b, begin, end, block, {}, [&](Expr first) {
      Plane::Run run = {{channel, first}, 1, min(end - first, block)};
      input->load(run, [&](Expr at, Expr x) { line.store(x, {at + history}); });
      output->store(run, [&](Expr at) {
        Expr sum = broadcast(constant, lanes);
        for (int64_t tap : llvm::seq(taps))
          sum = fma(line.load({at + tap * dilation}, lanes), weights[tap], sum);
        return finish(sum, channel,
                      laneNumbers(b, lanes).toIndex() + (first + at));
      });
      forLoop(b, 0, history, 1, {}, [&](Expr slot) {
        line.store(line.load({run.count + slot}), {slot});
      });
    });
    if (after)
      after->store(past, [&](Expr at) { return line.load({at}, lanes); });
  });
}

void lowerConvolution(ConvolveOp op, const Simd &simd) {
  op = cast<ConvolveOp>(moveToBuffers(op));
  Builder b(op.getLoc(), op);
  Exprs counts = sizesOf(b, op.getInput());
  counts.pop_back_n(2);
  if (op.getSequences())
    counts[0] = sizeOf(b, {op.getSequences(), 0}) - 1;
  counts.push_back(ceilDiv(sizeOf(b, op.getChannels()), block));
  forEachTask(product(counts), [&](Expr task) {
    Exprs batch = delinearize(task, counts);
    Expr firstChannel = batch.pop_back_val() * block;
    ConvolutionTask(b, op, simd, batch, firstChannel).emit();
  });
  op.erase();
}

} // namespace attn::cpu
