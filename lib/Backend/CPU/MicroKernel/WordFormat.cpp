#include "lib/Backend/CPU/MicroKernel/WordFormat.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace attn::cpu {

Expr WordFormat::pack(ArrayRef<Expr> vectors) const {
  if (elements() == 1)
    return vectors.front();
  Builder &b = vectors.front().builder();
  Type i32 = b.getI32Type();
  if (element.isF16()) {
    auto round = [&](Expr x) {
      return zeroExtend(asIntegers(x.to(element)), i32);
    };
    Expr low = round(vectors[0]);
    return bitcast(low | round(vectors[1]) << 16, b.getF32Type());
  }
  // Rounds halves up, which for weights is as good as to even.
  auto round = [&](Expr x) { return bitcast(x, i32) + 0x8000; };
  Expr low = round(vectors[0]) >> 16;
  return bitcast(low | (round(vectors[1]) & -0x10000), b.getF32Type());
}

Expr WordFormat::unpack(Expr words, int64_t position) const {
  if (elements() == 1)
    return words;
  Builder &b = words.builder();
  Expr bits = bitcast(words, b.getI32Type());
  if (element.isBF16())
    return bitcast(position ? bits & -0x10000 : bits << 16, b.getF32Type());
  return bitcast((bits >> 16 * position).to(b.getI16Type()), element).toF32();
}

Expr WordFormat::load(const Buffer &buffer, ArrayRef<Term> indices,
                      int64_t lanes) const {
  if (elements() == 1 || getElementTypeOrSelf(buffer.memref.type()).isF32())
    return buffer.load(indices, lanes).toF32();
  return bitcast(buffer.load(indices, lanes * elements()),
                 buffer.memref.builder().getF32Type());
}

Expr WordFormat::asIntegers(Expr words) const {
  return bitcast(words, words.builder().getIntegerType(32 / elements()));
}

Expr WordFormat::magnitudes(Expr words) const {
  return asIntegers(words) & llvm::maxIntN(32 / elements());
}

Expr WordFormat::isFinite(Expr magnitudes) const {
  auto infinity = APFloat::getInf(cast<FloatType>(element).getFloatSemantics());
  return magnitudes < infinity.bitcastToAPInt().getSExtValue();
}

Expr WordFormat::drop(Expr words, Expr flags) const {
  return bitcast(select(flags, 0, asIntegers(words)),
                 words.builder().getF32Type());
}

Expr WordFormat::dropUnweighted(Expr values, Expr weights) const {
  return drop(values, equal(asIntegers(weights), 0));
}

} // namespace attn::cpu
