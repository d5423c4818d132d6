#include "lib/Backend/CPU/MicroKernel/Bfmmla.h"

#include "mlir/Dialect/ArmNeon/ArmNeonDialect.h"

using namespace mlir;

namespace attn::cpu {

constexpr int64_t lanes = bfmmlaSide * bfmmlaSide;

static Expr shuffle(Expr first, Expr second, ArrayRef<int64_t> sources) {
  Builder &b = first.builder();
  return {b,
          vector::ShuffleOp::create(b, first.value(), second.value(), sources)};
}

RegisterTile multiplyWithBfmmla(const BlockProduct &product,
                                const WordFormat &format) {
  assert(product.rows % bfmmlaSide == 0 && "rows come in pairs");
  Builder &b = product.end.builder();
  RegisterTile tile(b, product.rows, product.vectors, lanes);
  // Until the end, the two registers of two rows hold their left and their
  // right square.
  auto sumOf = [&](int64_t row, int64_t vector) -> Expr & {
    return tile.sums[row * product.vectors + vector];
  };
  auto load = [&](const Place &place, int64_t count) {
    return format.load(place.buffer, place.indices, count);
  };
  auto addTo = [&](Expr &sum, Expr left, Expr right) {
    Value leftPairs = bitcast(left, b.getBF16Type());
    Value rightPairs = bitcast(right, b.getBF16Type());
    sum = {b, arm_neon::BfmmlaOp::create(b, sum.type(), sum.value(), leftPairs,
                                         rightPairs)};
  };

  auto addStep = [&](Expr word) {
    for (int64_t i = 0; product.prefetch && i < bfmmlaSide; ++i)
      product.prefetch(word + i);
    Exprs squares;
    for (int64_t vector = 0; vector < product.vectors; ++vector) {
      Expr first = load(product.right(vector, word), lanes);
      Expr second = load(product.right(vector, word + 1), lanes);
      squares.push_back(shuffle(first, second, {0, 4, 1, 5}));
      squares.push_back(shuffle(first, second, {2, 6, 3, 7}));
    }
    for (int64_t row = 0; row < product.rows; row += bfmmlaSide) {
      Expr upper = load(product.left(row, word), bfmmlaSide);
      Expr lower = load(product.left(row + 1, word), bfmmlaSide);
      Expr left = shuffle(upper, lower, {0, 1, 2, 3});
      for (auto [i, right] : llvm::enumerate(squares))
        addTo(sumOf(row + i % 2, i / 2), left, right);
    }
  };
  forLoop(b, product.begin, product.end, bfmmlaSide, {tile.sums}, addStep);

  for (int64_t row = 0; row < product.rows; row += bfmmlaSide)
    for (int64_t vector = 0; vector < product.vectors; ++vector) {
      Expr left = sumOf(row, vector), right = sumOf(row + 1, vector);
      sumOf(row, vector) = shuffle(left, right, {0, 1, 4, 5});
      sumOf(row + 1, vector) = shuffle(left, right, {2, 3, 6, 7});
    }
  return tile;
}

} // namespace attn::cpu
