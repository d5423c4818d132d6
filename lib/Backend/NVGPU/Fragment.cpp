#include "lib/Backend/NVGPU/Fragment.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn::nvgpu {

Fragment::Fragment(Builder &b, int rows, int columns)
    : layout(FragmentLayout::forMatrix(rows, columns)),
      registers(layout.size(), f32Constant(b, 0)) {}

void Fragment::map(function_ref<Expr(Expr, int, int)> function) {
  for (int column = 0; column < layout.columns; ++column)
    for (int row = 0; row < layout.rows; ++row)
      at(row, column) = function(at(row, column), row, column);
}

void Fragment::scaleRows(const Rows &factors) {
  map([&](Expr element, int row, int) { return element * factors[row]; });
}

void Fragment::rescaleRows(const Rows &factors) {
  if (matchPattern(factors.front().value(), m_OneFloat()))
    return;
  Expr changed = notEqual(factors.front(), 1);
  for (Expr factor : ArrayRef(factors).drop_front())
    changed = changed | notEqual(factor, 1);
  ifThen(anyLane(changed), *this, [&] { scaleRows(factors); });
}

Exprs Fragment::pack(Type type) const {
  Exprs packed;
  for (size_t i = 0; i < registers.size(); i += 2)
    packed.push_back(packPair(registers[i], registers[i + 1], type));
  return packed;
}

Expr Fragment::reduceRow(int row, Expr start, Expr (*combine)(Term, Term)) {
  // Two chains, so that an instruction need not wait for the one before.
  Expr even = combine(start, at(row, 0)), odd = at(row, 1);
  for (int column = 2; column < layout.columns; column += 2) {
    even = combine(even, at(row, column));
    odd = combine(odd, at(row, column + 1));
  }
  return combine(even, odd);
}

Expr Fragment::isFinite(int row) {
  Expr sum = reduceRow(row, at(row, 0).like(0), operator+);
  return equal(sum * 0, 0);
}

Rows Fragment::maxOfRows(const Rows &floor) {
  Rows highest;
  for (int row = 0; row < layout.rows; ++row)
    highest.push_back(reduceLanes(reduceRow(row, floor[row], max),
                                  [](Expr x, Expr y) { return max(x, y); }));
  return highest;
}

Rows Fragment::weighAndSum(const Rows &sums,
                           function_ref<Expr(Expr, size_t)> weigh) {
  map([&](Expr score, int row, int) { return weigh(score, row); });
  Rows result;
  for (int row = 0; row < layout.rows; ++row)
    result.push_back(reduceRow(row, sums[row], operator+));
  return result;
}

Expr Fragment::sumAcrossLanes(Expr part) {
  return reduceLanes(part, std::plus<Expr>());
}

Expr Fragment::reduceLanes(Expr part, function_ref<Expr(Expr, Expr)> combine) {
  for (int distance : {1, 2})
    part = combine(part, shuffleXor(part, distance));
  return part;
}

Exprs rowsOfThread(Expr first, int count, Expr lane) {
  Exprs rows;
  Expr origin = first + FragmentLayout::originOf(lane).row;
  for (int i = 0; i < FragmentLayout::forMatrix(count, 0).rows; ++i)
    rows.push_back(origin + FragmentLayout::rowOffset(i));
  return rows;
}

Rows fitHalfPrecision(MutableArrayRef<Fragment> matrices, Rows &levels) {
  constexpr double top = 0x1p14;
  constexpr int32_t exponentBits = 0xff << 23, twiceBias = 254 << 23;
  Builder &b = levels.front().builder();
  Rows largest =
      llvm::map_to_vector<4>(levels, [&](Expr level) { return level * top; });
  for (Fragment sizes : matrices) {
    sizes.map([](Expr element, int, int) { return magnitude(element); });
    largest = sizes.maxOfRows(largest);
  }

  Rows inverses, factors;
  for (auto [level, size] : llvm::zip_equal(levels, largest)) {
    Expr finite = min(size, std::numeric_limits<float>::max());
    Expr bits = bitcast(finite * (1 / top), b.getI32Type()) & exponentBits;
    inverses.push_back(bitcast(twiceBias - bits, b.getF32Type()));
    factors.push_back(level * inverses.back());
    level = bitcast(bits, b.getF32Type());
  }
  for (Fragment &matrix : matrices)
    matrix.scaleRows(inverses);
  return factors;
}

} // namespace attn::nvgpu
