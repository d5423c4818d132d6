#include "lib/Backend/NVGPU/Recurrence/KeyGates.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// Adjacent threads share one token, and take turns at runs of its channels.
class Channels {
public:
  Channels(const ChunkMemory &memory, Expr thread)
      : sharers(memory.threads() / chunkTokens), token(thread / sharers),
        share(thread % sharers), memory(memory) {}

  Exprs read(const Floats &matrix, Expr row) const {
    Exprs own;
    for (int first = 0; first < memory.stagedWidth; first += sharers * run)
      own.append(matrix.run(row, share * run + first, run));
    return own;
  }

  /// Writes the token's row, times the decays of the tokens in [begin, end).
  void decay(const Floats &rows, Term begin, Term end, int tile) const {
    Builder &b = token.builder();
    Exprs own = read(rows, token);
    forLoop(b, begin, end, 1, own, [&](Expr other) {
      for (auto [x, a] : llvm::zip_equal(own, read(memory.decays, other)))
        x = x * a;
    });
    for (int i = 0; i < std::ssize(own); i += run)
      store(memory.tileAt(b, tile).pointerTo(token, share * run + i * sharers),
            ArrayRef(own).slice(i, run));
  }

  int sharers;
  Expr token, share;

private:
  static constexpr int run = 4;
  const ChunkMemory &memory;
};

} // namespace

void gateFactor(const ChunkMemory &memory, const Factor &factor, Expr thread) {
  Channels own(memory, thread);
  own.decay(factor.undecayed, 0, own.token + 1, factor.tile);

  Exprs key = own.read(memory.keys.undecayed, own.token);
  Expr firstOfWarp = thread / warpSize * (warpSize / own.sharers);
  forLoop(thread.builder(), firstOfWarp, chunkTokens, 1, key, [&](Expr row) {
    Expr isLater = row > own.token, dot = key.front().like(0);
    Exprs decays = own.read(memory.decays, row);
    for (auto [k, a, x] :
         llvm::zip_equal(key, decays, own.read(factor.undecayed, row))) {
      k = select(isLater, k * a, k);
      dot = fma(k, x, dot);
    }
    for (int distance = 1; distance < own.sharers; distance *= 2)
      dot = dot + shuffleXor(dot, distance);
    ifThen(equal(own.share, 0), {},
           [&] { store(factor.dots.pointerTo(own.token, row), dot); });
  });
}

void gateAddedKeys(const ChunkMemory &memory, Expr thread) {
  Channels own(memory, thread);
  own.decay(memory.keys.undecayed, own.token + 1, chunkTokens,
            memory.addedKeys);
}

} // namespace attn::nvgpu
