#include "lib/Backend/CPU/Recurrence/Tokens.h"

#include "dialect/MapTensors.h"
#include "lib/Backend/CPU/FinishRow.h"
#include "lib/Backend/CPU/Functions.h"

#include <numbers>

using namespace mlir;

namespace attn::cpu {

Tokens::Tokens(Builder &b, ChunksOp op, const Simd &simd, int64_t slots,
               int64_t keyBlock, int64_t valueBlock)
    : b(b), simd(simd), lanes(simd.lanes), operands(b, op),
      keyWidth(atColumns(operands.key.sizes)),
      valueWidth(atColumns(operands.value.sizes)),
      depth(roundUp(roundUp(keyWidth, keyBlock), lanes)),
      columns(roundUp(valueWidth, valueBlock)), total(slots),
      keys(scratch({slots, depth})), values(scratch({slots, columns})),
      queries(scratch({max(operands.heads, 1), slots, depth})),
      outputs(scratch({max(operands.heads, 1), slots, columns})),
      gateWidth(indexConstant(b, lanes)), betas(scratch({slots})) {
  Gating gating = operands.kind.gating;
  if (gating == Gating::KeyChannel || gating == Gating::ValueChannel)
    gateWidth = gatesRows() ? depth : columns;
  decays = scratch({slots + 1, gateWidth});
  if (gating != Gating::Constant)
    return;
  Expr gamma = broadcast(operands.power(indexConstant(b, 1)), lanes);
  forLoop(b, 0, slots, 1, {},
          [&](Expr slot) { decays.store(gamma, {slot, 0}); });
}

Buffer Tokens::scratch(ArrayRef<Term> shape) const {
  return Buffer::scratch(b, b.getF32Type(), shape);
}

void Tokens::forEachVector(Expr width, const Carried &carried,
                           function_ref<void(Expr)> body) const {
  forLoop(b, 0, width, lanes, carried, body);
}

void Tokens::loadRow(const Strided &from, Expr start, const Carried &carried,
                     function_ref<void(Expr, Expr)> take) const {
  Matrix(from, simd).branchOnStride(carried, [&](const Matrix &matrix) {
    forEachVector(matrix.width, carried, [&](Expr column) {
      take(column, matrix.load(start, column));
    });
  });
}

void Tokens::storeRow(const Strided &to, Expr start,
                      function_ref<Expr(Expr)> give) const {
  Matrix(to, simd).branchOnStride({}, [&](const Matrix &matrix) {
    forEachVector(matrix.width, {}, [&](Expr column) {
      matrix.store(give(column), start, column);
    });
  });
}

Expr Tokens::loadScalar(const Strided &from, Expr row) const {
  return Buffer({b, from.flat()}).load({from.offsetOf(row)}).toF32();
}

//===----------------------------------------------------------------------===//
// Gates
//===----------------------------------------------------------------------===//

/// e^x. It is 0 for −inf and for whatever is too small to matter.
static Expr toFactor(Expr logarithm) {
  constexpr double overflow = 128;
  Expr exponent = logarithm * std::numbers::log2e;
  exponent = select(exponent > overflow, overflow, exponent);
  return exp2Shifted(exponent, exponent.like(0), 1);
}

/// The state decays by the exp of a sum, and not by a product of rounded
/// factors, whose error would grow with the length of its memory.
void Tokens::readGate(Expr position, Expr slot) const {
  auto take = [&](Expr column, Expr logarithm) {
    decays.store(toFactor(logarithm), {slot, column});
    decays.store(decays.load({total, column}, lanes) + logarithm,
                 {total, column});
  };
  if (operands.kind.gating == Gating::Token)
    take(slot.like(0), broadcast(loadScalar(*operands.gate, position), lanes));
  else
    loadRow(*operands.gate, operands.gate->offsetOf(position), {}, take);
}

void Tokens::resetTotal() const {
  if (operands.gate)
    forEachVector(gateWidth, {}, [&](Expr column) {
      decays.store(floatVector(b, lanes, 0), {total, column});
    });
}

void Tokens::finishTotal(Expr count) const {
  if (!operands.gate)
    return decays.store(broadcast(operands.power(count), lanes), {total, 0});
  forEachVector(gateWidth, {}, [&](Expr column) {
    decays.store(toFactor(decays.load({total, column}, lanes)),
                 {total, column});
  });
}

std::optional<Expr> Tokens::columnDecay(Term slot, Expr column) const {
  if (operands.kind.gating == Gating::None || gatesRows())
    return std::nullopt;
  bool varies = operands.kind.gating == Gating::ValueChannel;
  return decays.load({slot, varies ? column : column.like(0)}, lanes);
}

Expr Tokens::decayColumns(Expr sums, Term slot, Expr column) const {
  std::optional<Expr> decay = columnDecay(slot, column);
  return decay ? sums * *decay : sums;
}

Expr Tokens::decayAndAdd(Expr state, Term slot, Expr row, Expr column,
                         Expr added) const {
  std::optional<Expr> decay =
      gatesRows() ? decays.load({slot, row}) : columnDecay(slot, column);
  return decay ? fma(state, *decay, added) : state + added;
}

//===----------------------------------------------------------------------===//
// Tokens
//===----------------------------------------------------------------------===//

Expr Tokens::applyBeta(Expr residual, Term slot) const {
  return operands.beta ? residual * betas.load({slot}) : residual;
}

void Tokens::readScaled(const Strided &from, Expr row, const Buffer &to,
                        ArrayRef<Term> at, FloatAttr epsilon,
                        double scale) const {
  auto indices = [&](Expr column) {
    SmallVector<Term> all(at);
    all.emplace_back(column);
    return all;
  };
  if (!epsilon)
    return loadRow(from, from.offsetOf(row), {}, [&](Expr column, Expr x) {
      to.store(x * scale, indices(column));
    });
  Expr squares = floatVector(b, lanes, 0);
  loadRow(from, from.offsetOf(row), squares, [&](Expr column, Expr x) {
    to.store(x, indices(column));
    squares = fma(x, x, squares);
  });
  Expr factor =
      scale / sqrt(laneOf(sumEach(squares), 0) + epsilon.getValueAsDouble());
  forEachVector(keyWidth, {}, [&](Expr column) {
    to.store(to.load(indices(column), lanes) * factor, indices(column));
  });
}

void Tokens::read(Expr position, Expr slot) const {
  // Only a retention has positions without a key or a query.
  bool isWhole = operands.kind.gating != Gating::Constant;
  Expr always = constant(b, b.getI1Type(), 1);
  auto clear = [&](const Buffer &rows, Expr width) {
    forEachVector(width, {}, [&](Expr column) {
      rows.store(floatVector(b, lanes, 0), {slot, column});
    });
  };
  if (operands.gate)
    readGate(position, slot);
  if (operands.beta)
    betas.store(loadScalar(*operands.beta, position), {slot});
  ifThen(
      isWhole ? always : operands.hasKey(position), {},
      [&] {
        readScaled(operands.key, position, keys, {slot},
                   operands.op.getKeyEpsilonAttr(), operands.keyScale);
        loadRow(operands.value, operands.value.offsetOf(position), {},
                [&](Expr column, Expr x) {
                  values.store(operands.kind.delta ? x : applyBeta(x, slot),
                               {slot, column});
                });
      },
      [&] {
        clear(keys, keyWidth);
        clear(values, valueWidth);
      });
  if (operands.output)
    ifThen(isWhole ? always : operands.hasQuery(position), {}, [&] {
      forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) {
        readScaled(operands.forHead(head).query, position - operands.offset,
                   queries, {head, slot}, operands.op.getQueryEpsilonAttr(),
                   operands.queryScale);
      });
    });
}

void Tokens::write(Expr position, Expr slot) const {
  Buffer row = scratch({1, columns});
  bool isPlain = operands.op.getEpilogue().empty();
  forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) {
    ChunkOperands own = operands.forHead(head);
    Exprs coordinates = own.coordinatesAt(position);
    auto computed = [&](Expr column) {
      return outputs.load({head, slot, column}, lanes);
    };
    if (!isPlain) {
      forEachVector(valueWidth, {}, [&](Expr column) {
        row.store(computed(column), {0, column});
      });
      applyEpilogue(own.epilogue, {row, slot.like(0), valueWidth, lanes},
                    coordinates);
    }
    storeRow(*own.output, own.output->offsetOf(coordinates.back()),
             [&](Expr column) {
               return isPlain ? computed(column) : row.load({0, column}, lanes);
             });
  });
}

} // namespace attn::cpu
