#include "lib/Backend/CPU/MicroKernel/Parts.h"

using namespace mlir;

namespace attn::cpu {

Expr isSplittable(Expr x) {
  constexpr int64_t mostExponent = 40;
  constexpr int64_t least = (127 - mostExponent) << 23,
                    greatest = (127 + mostExponent) << 23;
  Expr magnitude = bitcast(x, x.builder().getI32Type()) & llvm::maxIntN(32);
  Expr isInRange = magnitude >= least;
  isInRange = isInRange & (magnitude <= greatest);
  return isInRange | equal(magnitude, 0);
}

/// The bits of each part as an f32, whose low half is zero.
static std::array<Expr, 3> split(Expr x) {
  Builder &b = x.builder();
  std::array<Expr, 3> parts;
  for (Expr &part : MutableArrayRef(parts).drop_back()) {
    part = (bitcast(x, b.getI32Type()) + 0x8000) & -0x10000;
    x = x - bitcast(part, b.getF32Type());
  }
  parts.back() = bitcast(x, b.getI32Type());
  return parts;
}

static Expr join(Expr low, Expr high) {
  return bitcast(low >> 16 | high, low.builder().getF32Type());
}

Exprs splitLeft(Expr x) {
  auto [a0, a1, a2] = split(x);
  return {join(a0, a2), join(a0, a1)};
}

Exprs splitRight(Expr x) {
  auto [b0, b1, b2] = split(x);
  return {join(b2, b0), join(b1, b1), join(b0, b0)};
}

} // namespace attn::cpu
