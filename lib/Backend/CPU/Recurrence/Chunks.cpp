// The chunkwise form. With S the state before a chunk, and aᵢ the decay of its
// token i, a row x of Q or K reads the state after token i as
//
//   y = x S,  and then  y ← aⱼ y + (x · kⱼ) uⱼ  for each j ≤ i.
//
// Q's y is the output. The delta rule stops K's before its own token, and takes
// uᵢ = βᵢ (vᵢ − aᵢ y). A decay of the key channels goes into x and kⱼ in place
// of y, and one for a whole token goes into x S and the scores x · kⱼ. Decays
// are only ever multiplied, so no gate overflows or cancels, and no token reads
// a later one.
//
// The columns of V lie along the lanes. They are independent, so one panel of
// them goes through all the products of a chunk while it is in the first cache.

#include "lib/Backend/CPU/Recurrence/Chunks.h"

#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"
#include "lib/Backend/CPU/Recurrence/Tokens.h"
#include "lib/Lowering/Detach.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// The rows of a register tile.
constexpr int64_t rows = 6;

/// The vectors across it: the most that fit the registers and leave no padding.
/// But one has too few sums to hide the latency of a multiply-add.
int64_t chooseSpan(int64_t valueWidth, const Simd &simd) {
  int64_t vectors =
      valueWidth > 0 ? llvm::divideCeilSigned(valueWidth, simd.lanes) : 0;
  for (int64_t span : {4, 3})
    if (simd.registers == 32 && vectors % span == 0)
      return span;
  return vectors == 1 ? 1 : 2;
}

/// The columns of one register tile. The last panel may have fewer vectors.
struct Panel {
  Expr number;
  int64_t span;
};

class ChunkLoop : Tokens {
public:
  ChunkLoop(Builder &b, ChunksOp op, const Simd &simd, int64_t span)
      : Tokens(b, op, simd,
               llvm::alignTo(llvm::alignTo(op.getChunk(), rows), mostDots),
               rows, span * simd.lanes),
        kernel(MicroKernel::widening(simd, b.getF32Type())),
        chunk(op.getChunk()), span(span), panelWidth(span * lanes),
        state(scratch({columns / panelWidth, depth, panelWidth})),
        scores(scratch({operands.heads + 1, total, total})),
        readers(gatesRows() && operands.kind.delta ? scratch({total, depth})
                                                   : keys),
        prefix(scratch({gatesRows() ? Term(depth) : Term(total + 1)})),
        since(scratch({total})), residuals(scratch({total, columns})) {}

  void emit() const {
    loadState();
    Expr first = operands.begin;
    whileLoop(
        b, first, [&] { return first < operands.end; },
        [&] {
          Expr count = min(operands.end - first, chunk);
          if (operands.checkpoints)
            count = min(count, every() - first % every());
          passChunk(first, count);
          first = first + count;
          if (operands.checkpoints)
            ifThen(equal(first % every(), 0), {}, [&] {
              storeState(*operands.checkpoints, first / every() - 1);
            });
        });
    ifThen(operands.hasFinal, {}, [&] { storeState(operands.final, {}); });
  }

private:
  /// The products of rows that are summed up together.
  static constexpr int64_t mostDots = 8;

  void passChunk(Expr first, Expr count) const {
    resetTotal();
    if (gatesRows())
      forEachVector(keyWidth, {}, [&](Expr channel) {
        prefix.store(floatVector(b, lanes, 1), {channel});
      });
    if (gatesTokens())
      prefix.store(f32Constant(b, 1), {0});
    forLoop(b, 0, count, 1, {}, [&](Expr slot) {
      read(first + slot, slot);
      computeScores(slot);
    });
    finishTotal(count);

    int64_t rest =
        llvm::divideCeilSigned(valueWidth.asConstant().value_or(0), lanes) %
        span;
    Expr whole = columns / panelWidth - int64_t{rest != 0};
    forLoop(b, 0, whole, 1, {},
            [&](Expr number) { passPanel({number, span}, first, count); });
    if (rest != 0)
      passPanel({whole, rest}, first, count);

    forLoop(b, 0, count, 1, {}, [&](Expr slot) {
      Expr position = first + slot;
      if (operands.output)
        ifThen(operands.hasQuery(position), {}, [&] { write(position, slot); });
      if (operands.residuals)
        storeRow(
            *operands.residuals, operands.residuals->offsetOf(position),
            [&](Expr column) { return residuals.load({slot, column}, lanes); });
    });
  }

  void passPanel(Panel panel, Expr first, Expr count) const {
    if (operands.kind.delta)
      forLoop(b, 0, count, rows, {},
              [&](Expr slot) { applyDeltaRule(panel, slot); });
    if (operands.output)
      forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) {
        forLoop(b, 0, count, rows, {},
                [&](Expr slot) { computeOutputs(panel, head, slot); });
      });
    updateState(panel, first, count);
  }

  bool gatesTokens() const {
    return llvm::is_contained({Gating::Constant, Gating::Token},
                              operands.kind.gating);
  }
  int64_t countDots() const { return std::min(lanes, mostDots); }

  /// Multiplies a token's rows of Q, and of K for the delta rule, by the keys
  /// so far. K's scores come after those of the heads.
  void computeScores(Expr slot) const {
    if (gatesRows())
      decayKeys(slot);
    if (gatesTokens())
      multiplyDecays(slot);
    if (operands.kind.delta)
      multiplyByKeys(keys, {slot}, operands.heads, slot, slot);
    if (operands.output)
      forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) {
        multiplyByKeys(queries, {head, slot}, head, slot, slot + 1);
      });
    if (gatesRows())
      decayReaders(slot);
  }

  void multiplyByKeys(const Buffer &matrix, ArrayRef<Term> row, Expr head,
                      Expr slot, Expr count) const {
    int64_t block = countDots();
    forLoop(b, 0, count, block, {}, [&](Expr key) {
      Exprs sums(block, floatVector(b, lanes, 0));
      forEachVector(keyWidth, sums, [&](Expr channel) {
        SmallVector<Term> at(row);
        at.emplace_back(channel);
        Expr own = matrix.load(at, lanes);
        for (auto [i, sum] : llvm::enumerate(sums))
          sum = fma(own, keys.load({key + i, channel}, lanes), sum);
      });
      Expr dots = sumEach(sums);
      scores.store(gatesTokens() ? dots * since.load({key}, block) : dots,
                   {head, slot, key});
    });
  }

  /// Brings `prefix` and `since` up to a token.
  void multiplyDecays(Expr slot) const {
    Expr decay = decays.load({slot, 0});
    prefix.store(prefix.load({slot}) * decay, {slot + 1});
    forLoop(b, 0, slot + 1, countDots(), {}, [&](Expr key) {
      Expr isEarlier = laneNumbers(b, countDots()) < (slot - key).toI32();
      since.store(select(isEarlier, since.load({key}, countDots()) * decay, 1),
                  {key});
    });
  }

  /// y after a token's decay, unless its terms have that already.
  Expr decaySums(Expr sums, Expr slot, Expr column) const {
    return gatesTokens() ? sums : decayColumns(sums, slot, column);
  }

  /// The keys before a token take its decay.
  void decayKeys(Expr slot) const {
    forLoop(b, 0, slot, 1, {}, [&](Expr key) {
      forEachVector(keyWidth, {}, [&](Expr channel) {
        Expr decay = decays.load({slot, channel}, lanes);
        keys.store(keys.load({key, channel}, lanes) * decay, {key, channel});
      });
    });
  }

  /// What reads the state takes the decay since the start of the chunk.
  void decayReaders(Expr slot) const {
    forEachVector(keyWidth, {}, [&](Expr channel) {
      Expr decay = decays.load({slot, channel}, lanes);
      decay = decay * prefix.load({channel}, lanes);
      prefix.store(decay, {channel});
      if (operands.kind.delta)
        readers.store(keys.load({slot, channel}, lanes) * decay,
                      {slot, channel});
      forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) {
        queries.store(queries.load({head, slot, channel}, lanes) * decay,
                      {head, slot, channel});
      });
    });
  }

  /// The y of the rows from `slot` on, up to the token before them.
  RegisterTile
  readState(Panel panel, Expr head, Expr slot,
            function_ref<Place(Expr row, Expr channel)> left) const {
    RegisterTile tile = kernel.multiply(
        {.rows = rows,
         .vectors = panel.span,
         .begin = slot.like(0),
         .end = keyWidth,
         .left = [&](int64_t i,
                     Expr channel) { return left(slot + i, channel); },
         .right =
             [&](int64_t vector, Expr channel) {
               return Place{state, {panel.number, channel, vector * lanes}};
             }});
    if (gatesTokens())
      for (auto [i, sum] : llvm::enumerate(tile.sums))
        sum = sum * prefix.load({slot + (i / panel.span + 1)});
    forLoop(b, 0, slot, 1, tile.sums,
            [&](Expr key) { addKey(tile, panel, head, slot, key, 0); });
    return tile;
  }

  /// One step of y, for the rows of the tile from `firstRow` on.
  void addKey(RegisterTile &tile, Panel panel, Expr head, Expr slot, Expr key,
              int64_t firstRow) const {
    for (int64_t row : llvm::seq(firstRow, rows)) {
      Expr score = scores.load({head, slot + row, key});
      for (int64_t vector : llvm::seq(panel.span)) {
        Expr column = columnOf(panel, vector);
        Expr &sum = tile.sums[row * panel.span + vector];
        sum = decaySums(sum, key, column);
        sum = fma(score, values.load({key, column}, lanes), sum);
      }
    }
  }

  /// Replaces a tile of V by its updates.
  void applyDeltaRule(Panel panel, Expr slot) const {
    RegisterTile tile =
        readState(panel, operands.heads, slot, [&](Expr row, Expr channel) {
          return Place{readers, {row, channel}};
        });
    for (int64_t row : llvm::seq(rows)) {
      Expr key = slot + row;
      for (int64_t vector : llvm::seq(panel.span)) {
        Expr column = columnOf(panel, vector);
        Expr known =
            decaySums(tile.sums[row * panel.span + vector], key, column);
        Expr residual = values.load({key, column}, lanes) - known;
        if (operands.residuals)
          residuals.store(residual, {key, column});
        values.store(applyBeta(residual, key), {key, column});
      }
      addKey(tile, panel, operands.heads, slot, key, row + 1);
    }
  }

  void computeOutputs(Panel panel, Expr head, Expr slot) const {
    RegisterTile tile =
        readState(panel, head, slot, [&](Expr row, Expr channel) {
          return Place{queries, {head, row, channel}};
        });
    for (int64_t row : llvm::seq(rows)) {
      addKey(tile, panel, head, slot, slot + row, row);
      for (int64_t vector : llvm::seq(panel.span))
        outputs.store(tile.sums[row * panel.span + vector],
                      {head, slot + row, columnOf(panel, vector)});
    }
  }

  /// Each update takes the decay of the tokens after it.
  void decayUpdates(Panel panel, Expr count) const {
    if (operands.kind.gating == Gating::None || gatesRows())
      return;
    Exprs later(panel.span, floatVector(b, lanes, 1));
    forLoop(b, 0, count, 1, later, [&](Expr age) {
      Expr slot = count - 1 - age;
      for (int64_t vector : llvm::seq(panel.span)) {
        Expr column = columnOf(panel, vector);
        values.store(values.load({slot, column}, lanes) * later[vector],
                     {slot, column});
        later[vector] = decayColumns(later[vector], slot, column);
      }
    });
  }

  void updateState(Panel panel, Expr first, Expr count) const {
    decayUpdates(panel, count);
    Expr tiles = ceilDiv(keyWidth, rows);
    forLoop(b, 0, tiles, 1, {}, [&](Expr number) {
      prefetch(first + count, panel.number * tiles + number,
               columns / panelWidth * tiles);
      Expr row = number * rows;
      RegisterTile tile = kernel.multiply(
          {.rows = rows,
           .vectors = panel.span,
           .begin = count.like(0),
           .end = count,
           .left = [&](int64_t i,
                       Expr slot) { return Place{keys, {slot, row + i}}; },
           .right =
               [&](int64_t vector, Expr slot) {
                 return Place{values, {slot, columnOf(panel, vector)}};
               }});
      tile.forEach([&](int64_t i, int64_t vector, Expr sum) {
        SmallVector<Term> at = {panel.number, row + i, vector * lanes};
        state.store(decayAndAdd(state.load(at, lanes), total, row + i,
                                columnOf(panel, vector), sum),
                    at);
      });
    });
  }

  /// Asks for one of `shares` of the lines of the chunk that begins at `next`.
  void prefetch(Expr next, Expr share, Expr shares) const {
    auto ask = [&](const Strided &matrix, Expr firstRow) {
      int64_t line = cacheLineBits / matrix.elementType.getIntOrFloatBitWidth();
      Expr across = max(ceilDiv(matrix.sizes.back(), line), 1);
      Expr each = ceilDiv(across * chunk, shares);
      Buffer memory({b, matrix.flat()});
      forLoop(b, share * each, min((share + 1) * each, across * chunk), 1, {},
              [&](Expr number) {
                Expr start = matrix.offsetOf(firstRow + number / across);
                memory.prefetch({start + number % across * line});
              });
    };
    ask(operands.key, next);
    ask(operands.value, next);
    if (operands.gate)
      ask(*operands.gate, next);
    if (operands.output)
      forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) {
        ChunkOperands own = operands.forHead(head);
        ask(own.query, next - operands.offset);
        ask(*own.output, next - operands.offset);
      });
  }

  Expr columnOf(Panel panel, int64_t vector) const {
    return panel.number * panelWidth + vector * lanes;
  }
  SmallVector<Term> placeInState(Expr row, Expr column) const {
    return {column / panelWidth, row, column % panelWidth};
  }
  int64_t every() const { return operands.op.getEveryAttr().getInt(); }

  void loadState() const {
    forLoop(b, 0, keyWidth, 1, {}, [&](Expr row) {
      auto put = [&](Expr column, Expr x) {
        state.store(x, placeInState(row, column));
      };
      ifThen(
          operands.hasInitial, {},
          [&] {
            loadRow(operands.initial, operands.initial.offsetOf(row), {}, put);
          },
          [&] {
            forEachVector(valueWidth, {}, [&](Expr column) {
              put(column, floatVector(b, lanes, 0));
            });
          });
    });
  }

  /// `which` holds the coordinates of a matrix of `to`.
  void storeState(const Strided &to, ArrayRef<Expr> which) const {
    forLoop(b, 0, keyWidth, 1, {}, [&](Expr row) {
      Exprs at(which);
      at.push_back(row);
      storeRow(to, to.offsetOf(at), [&](Expr column) {
        return state.load(placeInState(row, column), lanes);
      });
    });
  }

  MicroKernel kernel;
  /// A register tile has `rows` by `span` vectors, and is as wide as a panel.
  int64_t chunk, span, panelWidth;
  /// [panel, depth, panelWidth]
  Buffer state;
  /// [head, slot, key]
  Buffer scores;
  /// The keys as the delta rule reads the state with them.
  Buffer readers;
  /// The decay since the start of the chunk: of each channel so far, or of a
  /// whole token before each slot.
  Buffer prefix;
  /// The decay that each key has met so far.
  Buffer since;
  Buffer residuals;
};

/// Products of strong decays pass through the subnormal numbers, on which an
/// x86 may be a hundred times slower. Within `body` those count as 0.
void withoutSubnormals(Builder &b, const Target &target,
                       function_ref<void()> body) {
  if (!target.has("sse2"))
    return body();
  constexpr int64_t flushResults = 1 << 15, flushOperands = 1 << 6;
  Buffer word = Buffer::scratch(b, b.getI32Type(), {1});
  Expr address(b,
               memref::ExtractAlignedPointerAsIndexOp::create(b, word.memref));
  Value pointer = LLVM::IntToPtrOp::create(
      b, b.getType<LLVM::LLVMPointerType>(), address.toI64().value());
  auto call = [&](StringRef name) {
    LLVM::CallIntrinsicOp::create(b, b.getStringAttr(name), pointer)
        ->setAttr(kOnlyForSpeedAttr, b.getUnitAttr());
  };
  auto setMode = [&](Expr mode) {
    word.store(mode, {0});
    call("llvm.x86.sse.ldmxcsr");
  };
  call("llvm.x86.sse.stmxcsr");
  Expr mode = word.load({0});
  setMode(mode | (flushResults | flushOperands));
  body();
  setMode(mode);
}

} // namespace

/// A longer chunk has more scores for each token, which only a wide state
/// repays by being loaded and stored less often.
unsigned chooseChunk(const RecurrenceKind &kind) {
  return rows * (kind.valueWidth <= 64 ? 2 : 3);
}

void emitChunks(Builder &b, ChunksOp op, const Simd &simd) {
  // Only a task knows the length of a packed sequence.
  Expr count = Expr(b, op.getEnd()) - Expr(b, op.getBegin());
  bool isPacked = op.getDecay().empty() && !Expr(b, op.getBegin()).asConstant();
  Expr isStep =
      isPacked && op.getOutput() && !op.getResiduals() && !op.getCheckpoints()
          ? equal(count, 1)
          : constant(b, b.getI1Type(), int{op.isRecurrent()});
  int64_t span = chooseSpan(op.getKind().valueWidth, simd);
  withoutSubnormals(b, *Target::of(op), [&] {
    ifThen(
        isStep, {}, [&] { emitStep(b, op, simd); },
        [&] { ChunkLoop(b, op, simd, span).emit(); });
  });
}

} // namespace attn::cpu
