// The recurrent form. One token is bound by memory, so the state streams from
// the caller's input to the caller's output with no copy between. The delta
// rule reads it once before that, which brings it into the cache.

#include "lib/Backend/CPU/Recurrence/Chunks.h"
#include "lib/Backend/CPU/Recurrence/Tokens.h"

using namespace mlir;

namespace attn::cpu {
namespace {

class Step : Tokens {
public:
  Step(Builder &b, ChunksOp op, const Simd &simd)
      : Tokens(b, op, simd, /*slots=*/1, /*keyBlock=*/1, simd.lanes),
        before(operands.initial, simd), after(operands.final, simd) {}

  void emit() {
    resetTotal();
    read(operands.begin, indexConstant(b, 0));
    Expr isRegular = before.isRegular() & after.isRegular();
    ifThen(
        isRegular & equal(keyWidth % regularRows, 0), {},
        [&] {
          Step regular = *this;
          regular.before = before.assumeRegular();
          regular.after = after.assumeRegular();
          regular.rows = regularRows;
          regular.passState();
        },
        [&] { passState(); });
    write(operands.begin, indexConstant(b, 0));
  }

private:
  static constexpr int64_t regularRows = 4;

  void passState() const {
    if (operands.kind.delta)
      applyDeltaRule();
    // The last head stores the state, which may overwrite what the others read.
    Expr last = operands.heads - 1;
    forLoop(b, 0, last, 1, {},
            [&](Expr head) { computeOutput(head, operands.hasFinal.like(0)); });
    computeOutput(max(last, 0), operands.hasFinal);
  }

  void applyDeltaRule() const {
    Buffer known = scratch({columns});
    forEachVector(valueWidth, {}, [&](Expr column) {
      known.store(floatVector(b, lanes, 0), {column});
    });
    ifThen(operands.hasInitial, {}, [&] {
      forLoop(b, 0, keyWidth, rows, {}, [&](Expr first) {
        Exprs factors;
        for (int64_t i : llvm::seq(rows)) {
          Expr key = keys.load({0, first + i});
          factors.push_back(gatesRows() ? key * decays.load({0, first + i})
                                        : key);
        }
        forEachVector(valueWidth, {}, [&](Expr column) {
          Expr sum = known.load({column}, lanes);
          for (int64_t i : llvm::seq(rows))
            sum = fma(loadState(first + i, column), factors[i], sum);
          known.store(sum, {column});
        });
      });
    });
    forEachVector(valueWidth, {}, [&](Expr column) {
      Expr old = decayColumns(known.load({column}, lanes), 0, column);
      values.store(applyBeta(values.load({0, column}, lanes) - old, 0),
                   {0, column});
    });
  }

  void computeOutput(Expr head, Expr storesState) const {
    forEachVector(valueWidth, {}, [&](Expr column) {
      outputs.store(floatVector(b, lanes, 0), {head, 0, column});
    });
    forLoop(b, 0, keyWidth, rows, {}, [&](Expr first) {
      forEachVector(valueWidth, {}, [&](Expr column) {
        Expr update = values.load({0, column}, lanes);
        Expr sum = outputs.load({head, 0, column}, lanes);
        Exprs states;
        for (int64_t i : llvm::seq(rows)) {
          Expr row = first + i, state = update * keys.load({0, row});
          ifThen(operands.hasInitial, state, [&] {
            state = decayAndAdd(loadState(row, column), 0, row, column, state);
          });
          sum = fma(state, queries.load({head, 0, row}), sum);
          states.push_back(state);
        }
        ifThen(storesState, {}, [&] {
          for (int64_t i : llvm::seq(rows))
            after.store(states[i], operands.final.offsetOf(first + i), column);
        });
        outputs.store(sum, {head, 0, column});
      });
    });
  }

  Expr loadState(Expr row, Expr column) const {
    return before.load(operands.initial.offsetOf(row), column);
  }

  Matrix before, after;
  /// The rows of the state that share a load of the sums.
  int64_t rows = 1;
};

} // namespace

void emitStep(Builder &b, ChunksOp op, const Simd &simd) {
  Step(b, op, simd).emit();
}

} // namespace attn::cpu
