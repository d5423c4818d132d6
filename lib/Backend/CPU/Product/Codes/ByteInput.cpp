#include "lib/Backend/CPU/Product/Codes/ByteInput.h"

#include "dialect/NumberFormat.h"

using namespace mlir;

namespace attn::cpu {

/// Every block has whole vectors of this length, and they whole words of codes.
static constexpr int64_t together = 16;

/// To the nearest i32. NaN gives some number, where a conversion gives poison.
static Expr roundSmall(Expr x) {
  constexpr float rounder = 0x1.8p23;
  return bitcast(x + rounder, x.builder().getI32Type()) -
         std::bit_cast<int32_t>(rounder);
}

ByteInput::ByteInput(const CodeLayout &layout, const Simd &simd, Expr count)
    : perWord(simd.hasByteDots || layout.format.bits < 8 ? 4 : 2),
      layout(layout), words(layout.codes.count / perWord) {
  Builder &b = count.builder();
  rows = Buffer::scratch(
      b, b.getI32Type(),
      {count, pitchFor(count.like(double(words + 2 * layout.format.blocks)))});
}

Expr ByteInput::loadFactor(Expr row, Expr block) const {
  Expr bits = load(row, block * 2 + words);
  return isExact() ? bits : reinterpret(bits, row.builder().getF32Type());
}

void ByteInput::setRow(Expr row, const Buffer &source, Expr start) const {
  Builder &b = row.builder();
  Type i32 = b.getI32Type(), f32 = b.getF32Type();
  const Codes &format = layout.format;
  Expr zeros = constant(b, VectorType::get(together, i32), 0);
  forLoop(b, 0, format.blocks, 1, {}, [&](Expr block) {
    auto forEachVector = [&](Expr &carried,
                             function_ref<void(Expr, Expr)> visit) {
      forLoop(b, 0, format.block, together, carried, [&](Expr i) {
        Expr first = block * format.block + i;
        visit(first, source.load({start + first}, together));
      });
    };
    // The least number, or the bits of the greatest magnitude, which NaN's are.
    Expr extreme = zeros, factor, inverse;
    forEachVector(extreme, [&](Expr, Expr x) {
      extreme = isExact() ? min(extreme, roundSmall(x))
                          : max(extreme, bitcast(x, i32) & INT32_MAX);
    });
    if (isExact()) {
      factor = reduce(vector::CombiningKind::MINSI, extreme) + 128;
    } else {
      Expr greatest =
          reinterpret(reduce(vector::CombiningKind::MAXSI, extreme), f32);
      // Below this, the inverse would overflow.
      greatest = select(greatest < 0x1p-119, 0x1p-119, greatest);
      inverse = 127 / greatest;
      factor = reinterpret(greatest / 127, i32);
    }

    Expr sum = zeros;
    int64_t codes = layout.codes.perWord(), fields = codes / perWord;
    forEachVector(sum, [&](Expr first, Expr x) {
      Expr bytes = isExact() ? roundSmall(x) - factor : roundSmall(x * inverse);
      sum = sum + bytes;
      bytes = permute(bytes.to(b.getIntegerType(32 / perWord)), [&](int64_t i) {
        return i - i % codes + i % perWord * fields + i % codes / perWord;
      });
      rows.store(bitcast(bytes, i32), {row, first / perWord});
    });
    rows.store(factor, {row, block * 2 + words});
    rows.store(reduce(vector::CombiningKind::ADD, sum) *
                   -format.zero.value_or(1),
               {row, block * 2 + (words + 1)});
  });
}

} // namespace attn::cpu
