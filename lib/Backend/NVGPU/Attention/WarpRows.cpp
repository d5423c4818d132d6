#include "lib/Backend/NVGPU/Attention/WarpRows.h"

#include "lib/Backend/NVGPU/Attention/Recompute.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/OutputRows.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {
namespace {

Normalizer normalizerFor(PartialOp op) {
  if (op.getUnnormalized())
    return {.plainScale = op.getScale().convertToDouble()};
  return {.toLog2 = op.getScale().convertToDouble() * std::numbers::log2e,
          .fuseScale = !getElementTypeOrSelf(op.getQuery()).isF32()};
}

Exprs rowsOfThread(Expr first, int count, Expr lane) {
  Exprs rows;
  Expr origin = first + FragmentLayout::originOf(lane).row;
  for (int i = 0; i < FragmentLayout::forMatrix(count, 0).rows; ++i)
    rows.push_back(origin + FragmentLayout::rowOffset(i));
  return rows;
}

} // namespace

WarpRows::WarpRows(PartialOp op, const Chip &chip, const Operands &operands,
                   Expr first, int count, Expr lane)
    : output(lane.builder(), count, TileShape(op).paddedValueWidth()),
      coordinates(llvm::map_to_vector(
          rowsOfThread(first, count, lane),
          [&](Expr row) { return operands.coordinatesOf(row); })),
      terms(op, chip, operands, first, count, lane, coordinates), op(op),
      operands(operands), first(first), lane(lane),
      normalizer(normalizerFor(op)) {
  Builder &b = lane.builder();
  state = Normalizer::init(b, b.getF32Type(), output.layout.rows);
}

/// Unrolled, a mask's loads would all start at once, in registers that are not
/// to spare. So a loop gathers its answers, 32 to a register.
void WarpRows::maskThroughBits(Fragment &scores, Expr firstKey) {
  constexpr int wordBits = 32, atOnce = 4;
  FragmentLayout layout = scores.layout;
  SmallVector<Exprs> rows = coordinates;
  for (Exprs &row : rows)
    row.back() = unhoistable(row.back());
  for (int first = 0; first < layout.columns; first += wordBits) {
    int count = std::min(wordBits, layout.columns - first);
    Exprs words(layout.rows, lane.like(0));
    forLoop(lane.builder(), lane.like(0), count, atOnce, words, [&](Expr bit) {
      Expr start =
          firstKey +
          (bit + first) * (FragmentLayout::columnOffset(atOnce) / atOnce);
      for (auto [word, row] : llvm::zip(words, rows)) {
        Expr answers = lane.like(0);
        for (int i = 0; i < atOnce; ++i)
          answers = answers |
                    inlineMask(op, row, start + FragmentLayout::columnOffset(i))
                            .toI32()
                        << i;
        word = word | answers << bit;
      }
    });
    for (int row = 0; row < layout.rows; ++row)
      for (int bit = 0; bit < count; ++bit) {
        Expr &score = scores.at(row, first + bit);
        score =
            select(notEqual(words[row] & static_cast<int32_t>(1U << bit), 0),
                   score, normalizer.hiddenScore());
      }
  }
}

void WarpRows::applyRegions(Fragment &products, const KeyTile &keys) {
  Expr firstKey = keys.begin + FragmentLayout::originOf(lane).column;
  auto keyOf = [&](int column) {
    return firstKey + FragmentLayout::columnOffset(column);
  };

  StagedTerms::Loaded loaded;
  if (!op.getScore().empty())
    products.map([&](Expr product, int row, int column) {
      return terms.score(product, row, column, keyOf(column), loaded);
    });
  // Across a branch, loading again is cheaper than the registers to keep them.
  if (!keys.unmasked.asConstant())
    loaded.clear();
  ifThen(!keys.unmasked, products, [&] {
    if (op.getMask().empty())
      return;
    if (terms.plan.maskGathers)
      return maskThroughBits(products, firstKey);
    products.map([&](Expr score, int row, int column) {
      Expr visible = terms.isVisible(row, column, keyOf(column), loaded);
      return select(visible, score, normalizer.hiddenScore());
    });
  });
  ifThen(keys.end - keys.begin < op.getSchedule().getKeyTile(), products, [&] {
    Expr remaining = keys.end - firstKey;
    products.map([&](Expr score, int, int column) {
      Expr inTile = FragmentLayout::columnOffset(column) < remaining;
      return select(inTile, score, normalizer.hiddenScore());
    });
  });
}

Rows WarpRows::normalize(Fragment &scores) {
  if (!normalizer.fuseScale)
    return normalizer.step(scores, state);
  // A fused scale subtracts the rounded product of the highest score. Where
  // that rounding would show, the highest score itself is subtracted first.
  double limit = 1024 / normalizer.toLog2;
  Rows highest = scores.maxOfRows(state.highest), lowered = highest;
  Exprs isFar;
  Expr isAnyFar = constant(lane.builder(), lane.builder().getI1Type(), 0);
  for (Expr score : highest) {
    Expr size(lane.builder(),
              math::AbsFOp::create(lane.builder(), score.value()));
    isFar.push_back((size > limit) & (score > -INFINITY));
    isAnyFar = isAnyFar | isFar.back();
  }
  ifThen(anyLane(isAnyFar), {scores, state.highest, lowered}, [&] {
    Rows amounts;
    for (auto [i, score] : llvm::enumerate(highest)) {
      amounts.push_back(select(isFar[i], score, 0));
      state.highest[i] = state.highest[i] - amounts[i];
      lowered[i] = score - amounts[i];
    }
    scores.map([&](Expr score, int row, int) { return score - amounts[row]; });
  });
  Rows factors = normalizer.step(scores, state, lowered);
  llvm::copy(highest, state.highest.begin());
  return factors;
}

void WarpRows::rescale(const Rows &factors) {
  if (normalizer.plainScale)
    return;
  Expr changed = notEqual(factors.front(), 1);
  for (Expr factor : ArrayRef(factors).drop_front())
    changed = changed | notEqual(factor, 1);
  ifThen(anyLane(changed), output, [&] { output.scaleRows(factors); });
}

void WarpRows::storeRow(int row) {
  OutputRow own = {output, row, TileShape(op).valueWidth, lane};
  own.applyEpilogue({op.getEpilogue(), op.getEpilogueCaptures()},
                    coordinates[row], lane.like(0));
  own.store(globalPointer(operands.output,
                          operands.output.offsetOf(coordinates[row])),
            operands.output.elementType, exists[row]);
}

void WarpRows::storeStatistics(int row) {
  auto write = [&](Value memref, Expr value) {
    Strided memory(lane.builder(), memref);
    store(globalPointer(memory, memory.offsetOf(coordinates[row])), value);
  };
  ifThen(exists[row] & equal(lane % 4, 0), {}, [&] {
    write(op.getStatistics()[0], normalizer.toNatural(state.highest[row]));
    write(op.getStatistics()[1], state.sum[row]);
  });
}

/// Tensor cores multiply a hidden key's row of V by zero, which spreads a NaN
/// or an infinity in it. They also read weights in f16, where one that no
/// softmax bounds may overflow. Either leaves an output that is not finite.
Expr WarpRows::isSpoilt() {
  Builder &b = lane.builder();
  Expr spoilt = constant(b, b.getI1Type(), 0);
  bool mayOverflow =
      normalizer.plainScale && operands.value.elementType.isF16();
  if (op.getMask().empty() && op.getScore().empty() && !mayOverflow)
    return spoilt;
  for (int row = 0; row < output.layout.rows; ++row) {
    Expr isWrong = exists[row] & !output.isFinite(row);
    // A visible score that is NaN makes the row NaN by any method.
    if (!normalizer.plainScale && terms.plan.implied.empty())
      isWrong = isWrong & equal(state.sum[row], state.sum[row]);
    spoilt = spoilt | isWrong;
  }
  return anyLane(spoilt);
}

void WarpRows::finish() {
  // Kept from before the key loop, these would hold registers all through it.
  lane = unhoistable(threadIndex(lane.builder())) % warpSize;
  coordinates.clear();
  for (Expr row : rowsOfThread(first, 8 * output.layout.rows, lane)) {
    exists.push_back(row < operands.rows);
    coordinates.push_back(operands.coordinatesOf(row));
  }

  for (Expr &sum : state.sum)
    sum = Fragment::sumAcrossLanes(sum);
  ifThen(isSpoilt(), *this, [&] {
    recompute(op, {coordinates, lane, normalizer}, output, state);
  });
  output.scaleRows(normalizer.finish(state));
  for (int row = 0; row < output.layout.rows; ++row) {
    storeRow(row);
    if (!op.getStatistics().empty())
      storeStatistics(row);
  }
}

} // namespace attn::nvgpu
