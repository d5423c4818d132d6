// Which constant factors of the scores a fused op can take as its scale.

#ifndef ATTN_ANALYSIS_SCALE_H
#define ATTN_ANALYSIS_SCALE_H

namespace attn {

/// Back ends multiply a scale by further constants, in f32.
constexpr bool canBeScale(double factor) {
  return factor > 0x1p-40 && factor < 0x1p40;
}

} // namespace attn

#endif // ATTN_ANALYSIS_SCALE_H
