#include "levels.hpp"

#include <cstdio>

int main() {
  const float a[] = {1 + 0x1p-13F, 1, 1};
  try {
    auto [rest, half] = attn::kernels::attn({a, {3, 1}}, 1 + 0x1p-12F);
    std::puts(rest(0, 0) == 0x1p-26F ? "fused" : rest(0, 0) ? "?" : "rounded");
    std::printf("%ld values, and %#x in f16\n", half.size(), half(0, 0).bits);
    attn::kernels::attn_shapes({a, {1, 3}}, 0);
  } catch (const attn::KernelError &error) {
    std::printf("code %d: %s\n", error.code, error.what());
  }
}
