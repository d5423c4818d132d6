// The backward kernel: a tile of keys stays, and the queries pass by it. Each
// step is two products, one pass over their pairs, and three more products.
//
// With keys along the lanes, a row's statistics are scalars, and a bias and its
// gradient are read and written along their own rows. No tile of scores is
// transposed: of the three gradients, two come out as their transposes instead.
//
// exp turns the last bit of a large score into much of its weight. So scores
// are rounded as the `lanes` loop rounded them when it found their shift.

#include "lib/Backend/CPU/Backward/Backward.h"

#include "lib/Backend/CPU/Backward/Product.h"
#include "lib/Backend/CPU/Backward/Runs.h"
#include "lib/Backend/CPU/Backward/Sums.h"
#include "lib/Backend/CPU/Functions.h"
#include "lib/Backend/CPU/Tables.h"

#include <numbers>

using namespace mlir;

namespace attn::cpu {
namespace {

using std::numbers::ln2, std::numbers::log2e;

/// No score is further above its shift, but for rounding.
constexpr double kHighestExponent = 65;

/// A softmax's numbers for one row.
struct Statistics {
  Expr shift, inverseSum, delta;
};

class BackwardKernel {
public:
  BackwardKernel(Builder &b, PartialBackwardOp op, const Simd &simd);

  void emit();

private:
  void emitStep(const Queries &next);
  void differentiateRow(Expr row);
  void differentiateGroup(IRMapping known, const Statistics &statistics,
                          Expr row, Expr slot, bool isMasked);
  void clearSlots(Expr row, Expr begin, Expr end) const;
  Expr loadStatistic(unsigned which, Expr row) const;
  Statistics loadStatistics(Expr row) const;
  Expr isIdle(Expr row) const;

  Builder &b;
  mutable PartialBackwardOp op;
  /// Whether scores and shifts are logarithms to the base 2.
  bool isBinary;
  bool hasRegions;
  Tile tile;
  Spans spans;
  PairCode code;
  Dependences dependences;
  Terms terms;
  Runs runs;
  /// Those of Q's and K's segments, and last that of dO and V.
  SmallVector<TileProduct, 0> products;
  SmallVector<Accumulation, 0> accumulations;
  /// Those of the current step.
  Queries queries;
};

} // namespace

BackwardKernel::BackwardKernel(Builder &b, PartialBackwardOp op,
                               const Simd &simd)
    : b(b), op(op), isBinary(op.getScore().empty() && !op.isUnnormalized()),
      hasRegions(!op.getScore().empty() || !op.getWeight().empty() ||
                 !op.getDerivative().empty()),
      tile(b, op, simd), spans(tile), code(op),
      dependences(code.region, op.getRank(), op.getCaptures().size()),
      terms(tile, code, dependences), runs(tile, code, dependences) {
  int64_t first = 0, whole = 0;
  for (int64_t width : op.getSegments().value_or(whole))
    products.emplace_back(
        tile, spans,
        TileProduct::Operands{
            op.getQuery(), op.getKey(), op.getQueryGradient(),
            op.getKeyGradient(), std::exchange(first, first + width), width,
            op.getScale().convertToDouble(), isBinary ? log2e : 1});
  products.emplace_back(
      tile, spans,
      TileProduct::Operands{.ofQueries = op.getOutputGradient(),
                            .ofKeys = op.getValue(),
                            .keyGradient = op.getValueGradient()});
  for (AccumulateOp add : code.accumulations)
    accumulations.emplace_back(tile, code, dependences, add);
}

Expr BackwardKernel::loadStatistic(unsigned which, Expr row) const {
  Exprs at = tile.coordinatesOf(queries, row);
  return Buffer({b, op.getStatistics()[which]})
      .load(SmallVector<Term>(at.begin(), at.end()));
}

/// The shift that the forward kernel had before it multiplied by ln 2. Where
/// that is ambiguous, this is the lower one, since weights are capped.
static Expr toBinary(Expr shift) {
  Expr wide = shift.to(shift.builder().getF64Type());
  Expr least = wide - max(wide, -wide) * 0x1p-24;
  return (least * (1.0 / static_cast<float>(ln2))).toF32();
}

/// Keeps a NaN.
static Expr capped(Expr x, double limit) { return select(x > limit, limit, x); }

Statistics BackwardKernel::loadStatistics(Expr row) const {
  if (op.isUnnormalized())
    return {};
  Expr shift = loadStatistic(0, row);
  return {isBinary ? toBinary(shift) : shift, 1 / loadStatistic(1, row),
          loadStatistic(2, row)};
}

/// Whether no key of the tile has weight for a row.
Expr BackwardKernel::isIdle(Expr row) const {
  Expr seesNothing = spans.slotsOfRow(row).isEmpty();
  return op.isUnnormalized() ? seesNothing
                             : seesNothing | equal(loadStatistic(1, row), 0);
}

/// Turns x into dx, and dw into what multiplied V.
void BackwardKernel::differentiateGroup(IRMapping known,
                                        const Statistics &statistics, Expr row,
                                        Expr slot, bool isMasked) {
  terms.recall(known, queries, row, slot);
  Expr counts = constant(b, b.getI1Type(), 1);
  if (isMasked)
    counts = spans.isVisible(row, slot);
  else
    runs.load(known, slot);
  auto evaluate = [&](Value value) {
    return broadcast(inlineValue(b, code.region, value, known,
                                 ColumnLanesReader{tile.lanes}),
                     tile.lanes);
  };
  Exprs x;
  for (const TileProduct &product : products)
    x.push_back(product.load(row, slot));
  Expr dw = x.pop_back_val();
  for (auto [argument, product] : llvm::zip_equal(code.products, x))
    known.map(argument, (product * (isBinary ? ln2 : 1)).value());
  known.map(code.dw, dw.value());

  Expr p = evaluate(code.score), ds = dw;
  if (!op.isUnnormalized()) {
    auto [shift, inverseSum, delta] = statistics;
    Expr exponent = isBinary ? x.front() - shift : (p - shift) * log2e;
    Type roundedTo = accumulations.empty() ? tile.kernel.format.elementType()
                                           : b.getF32Type();
    p = exp2OfNegative(capped(exponent, kHighestExponent), roundedTo);
    p = capped(p * inverseSum, 1);
    ds = p * (evaluate(code.dp) - delta);
    if (hasRegions)
      counts = counts & notEqual(p, 0);
  }
  known.map(code.p, p.value());
  known.map(code.ds, ds.value());

  Exprs results = llvm::map_to_vector<4>(code.dx, evaluate);
  // dQ's product leaves out what is not finite in K, and no softmax passes it
  // on.
  if (op.isUnnormalized())
    for (auto [dx, product] : llvm::zip_equal(results, x))
      dx = fma(product, 0, dx);
  results.push_back(evaluate(code.weight));
  for (auto [product, result] : llvm::zip_equal(products, results))
    product.scores.store(select(counts, result, 0), {row, slot});
  for (auto [add, sum] : llvm::zip_equal(code.accumulations, accumulations))
    sum.add(known, select(counts, evaluate(add.getTerm()), 0), queries, row,
            slot, isMasked ? std::nullopt : runs.locate(add, known, slot));
}

void BackwardKernel::clearSlots(Expr row, Expr begin, Expr end) const {
  forLoop(b, begin, end, tile.lanes, {}, [&](Expr slot) {
    for (const TileProduct &product : products)
      product.scores.store(floatVector(b, tile.lanes, 0), {row, slot});
  });
}

void BackwardKernel::differentiateRow(Expr row) {
  Span slots = spans.slotsOfRow(row);
  Statistics statistics = loadStatistics(row);
  IRMapping known = terms.computeRow(queries, row);
  for (Accumulation &accumulation : accumulations)
    accumulation.startRow();
  auto forEachGroup = [&](bool isMasked) {
    forLoop(b, slots.begin, slots.end, tile.lanes, {accumulations},
            [&](Expr slot) {
              differentiateGroup(known, statistics, row, slot, isMasked);
            });
  };
  ifThen(
      queries.masked, {accumulations}, [&] { forEachGroup(true); },
      [&] { forEachGroup(false); });
  for (const Accumulation &accumulation : accumulations)
    accumulation.finishRow(known);
  clearSlots(row, row.like(0), slots.begin);
  clearSlots(row, slots.end, tile.paddedKeys);
}

void BackwardKernel::emitStep(const Queries &next) {
  spans.evaluate(queries);
  terms.fill(queries);
  for (const TileProduct &product : products) {
    product.packQueries(queries, [&](Expr row) { return isIdle(row); });
    product.multiply([&](Expr row, Expr slot) {
      if (&product == &products.front() || &product == &products.back())
        runs.prefetch(queries, row, slot,
                      /*ofSums=*/&product == &products.back());
    });
  }
  forLoop(b, 0, tile.padRows(queries.count), 1, {}, [&](Expr row) {
    for (const TileProduct &product : products)
      product.prefetch(queries, next, row);
    ifThen((row < queries.count) & !isIdle(min(row, queries.count - 1)), {},
           [&] { differentiateRow(row); },
           [&] { clearSlots(row, row.like(0), tile.paddedKeys); });
    if (tile.perWord > 1)
      ifThen(equal(row % 2, 1), {}, [&] {
        for (const TileProduct &product : products)
          product.packCotangents(row);
      });
  });
  for (const Accumulation &accumulation : accumulations)
    accumulation.finishStep(queries);
  for (const TileProduct &product : llvm::reverse(products)) {
    product.addToKeyGradient();
    product.addToQueryGradient(queries);
  }
}

void BackwardKernel::emit() {
  for (const TileProduct &product : products)
    product.packKeys();
  forLoop(b, 0, Expr(b, op.getSteps()), 1, {}, [&](Expr step) {
    queries = tile.queriesAt(step);
    queries.masked = queries.masked | !runs.areRegular();
    emitStep(tile.queriesAt(step + 1));
  });
  for (const TileProduct &product : products)
    product.storeKeyGradient();
  for (const Accumulation &accumulation : accumulations)
    accumulation.finishTile();
}

void emitBackward(Builder &b, PartialBackwardOp op, const Simd &simd) {
  BackwardKernel(b, op, simd).emit();
}

} // namespace attn::cpu
