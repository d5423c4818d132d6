#include "lib/Backend/NVGPU/Attention/TileMask.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

TileMask::TileMask(const StagedTerms &terms, ArrayRef<Exprs> rows, Expr lane,
                   const KeyTile &keys)
    : terms(terms), code(terms.plan.code), rows(rows), keys(keys),
      layout(FragmentLayout::forMatrix(code.rowsPerWarp, code.keyTile)),
      firstKey(keys.begin + FragmentLayout::originOf(lane).column) {}

Expr TileMask::isVisible(ArrayRef<Expr> row, Expr key, IRMapping known) const {
  return code.evaluate(code.mask->front().back().getOperand(0), row, key,
                       std::move(known));
}

/// Unrolled, a mask's loads would all start at once, in registers that are not
/// to spare. So a loop gathers its answers, 32 to a register.
void TileMask::maskThroughBits(Hide hide) const {
  constexpr int atOnce = 4;
  Expr zero = firstKey.like(0);
  SmallVector<Exprs> ownRows(rows);
  for (Exprs &row : ownRows)
    row.back() = unhoistable(row.back());
  for (int first = 0; first < layout.columns; first += wordBits) {
    int count = std::min(wordBits, layout.columns - first);
    Exprs words(layout.rows, zero);
    forLoop(zero.builder(), zero, count, atOnce, words, [&](Expr bit) {
      Expr start =
          firstKey +
          (bit + first) * (FragmentLayout::columnOffset(atOnce) / atOnce);
      for (auto [word, row] : llvm::zip(words, ownRows)) {
        Expr answers = zero;
        for (int i = 0; i < atOnce; ++i)
          answers =
              answers |
              isVisible(row, start + FragmentLayout::columnOffset(i)).toI32()
                  << i;
        word = word | answers << bit;
      }
    });
    for (int row = 0; row < layout.rows; ++row)
      for (int bit = 0; bit < count; ++bit)
        hide(row, first + bit, notEqual(words[row] & bitOf(bit), 0));
  }
}

void TileMask::forEachCondition(const Carried &carried,
                                StagedTerms::Loaded &loaded, Hide hide) const {
  auto askEach = [&](function_ref<Expr(int row, int column)> ask) {
    for (int column = 0; column < layout.columns; ++column)
      for (int row = 0; row < layout.rows; ++row)
        hide(row, column, ask(row, column));
  };
  // Across a branch, loading again is cheaper than the registers to keep them.
  if (!keys.unmasked.asConstant())
    loaded.clear();
  ifThen(!keys.unmasked, carried, [&] {
    if (code.mask->empty())
      return;
    if (terms.plan.maskGathers)
      return maskThroughBits(hide);
    askEach([&](int row, int column) {
      Expr key = keyOf(column);
      IRMapping known = terms.recall(*code.mask, row, column, loaded);
      for (Value condition : terms.plan.implied)
        known.map(condition, keys.unmasked.like(1).value());
      return isVisible(rows[row], key, known);
    });
  });
  loaded.clear();
  ifThen(isRagged(), carried, [&] {
    Expr remaining = keys.end - firstKey;
    askEach([&](int, int column) {
      return FragmentLayout::columnOffset(column) < remaining;
    });
  });
}

} // namespace attn::nvgpu
