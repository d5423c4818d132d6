// Calls the kernel that window.cpp describes, and checks it against the
// formula.
#include "window.hpp"

#include <cmath>
#include <cstdio>
#include <vector>

constexpr int kHeads = 2, kTokens = 150, kWidth = 64, kWindow = 40;
using Heads = attn::Array<float, 4>;

static Heads makeInput(float frequency) {
  Heads heads({1, kHeads, kTokens, kWidth});
  float phase = 0;
  for (float &x : heads)
    x = std::sin(phase += frequency);
  return heads;
}

static std::vector<double> attendByFormula(const Heads &q, const Heads &k,
                                           const Heads &v, int head, int i) {
  std::vector<double> row(kWidth);
  double sum = 0;
  for (int j = std::max(0, i - kWindow + 1); j <= i; ++j) {
    double dot = 0;
    for (int x = 0; x < kWidth; ++x)
      dot += q(0, head, i, x) * k(0, head, j, x);
    sum += std::exp(dot / 8);
    for (int x = 0; x < kWidth; ++x)
      row[x] += std::exp(dot / 8) * v(0, head, j, x);
  }
  for (double &x : row)
    x /= sum;
  return row;
}

int main() {
  Heads q = makeInput(0.31F), k = makeInput(0.33F), v = makeInput(1.7F);
  Heads out = attn::kernels::attend(q, k, v, kWindow);

  int errors = 0;
  for (int head = 0; head < kHeads; ++head)
    for (int i = 0; i < kTokens; ++i) {
      std::vector<double> row = attendByFormula(q, k, v, head, i);
      for (int x = 0; x < kWidth; ++x)
        errors += !(std::abs(out(0, head, i, x) - row[x]) < 1e-5);
    }
  std::printf("%d of %ld values differ from the formula\n", errors, out.size());

  // A view wraps memory of your own. This one has too few heads.
  attn::View<const float, 4> oneHead(k.data, {1, 1, kTokens, kWidth});
  try {
    attn::kernels::attend(q, oneHead, v, kWindow, out);
    return 1;
  } catch (const attn::KernelError &error) {
    std::printf("refused, as it should be: %s\n", error.what());
  }
  return errors != 0;
}
