// The requests that bring the next key tile into the caches.
//
// A core reads memory fastest when several sequential streams keep it busy all
// the time: on Zen 3, four are half as fast again as one. So both halves of the
// next K and of the next V are asked for together, a line of each in a *round*,
// and key loops spread the rounds evenly over both their products.

#ifndef ATTN_BACKEND_CPU_ATTENTION_KEYSTREAMS_H
#define ATTN_BACKEND_CPU_ATTENTION_KEYSTREAMS_H

#include "lib/Backend/CPU/Attention/Task.h"

namespace attn::cpu {

/// Visits the offsets of a tile's rows in K and V, reading a page table once
/// for each page. The last key fills the `slots` past the tile's end.
void forEachKeyRow(
    const Task &task, const Keys &keys, int64_t slots,
    llvm::function_ref<void(Expr slot, Expr keyRow, Expr valueRow)> visit);

/// A *position* is a place in the streams: a slot of the tile's first half,
/// with 32 bits after the point.
class KeyStreams {
public:
  static constexpr int64_t count = 4;

  explicit KeyStreams(const Task &task);

  void aimAt(const Keys &next) const;

  /// The position at which the streams end.
  int64_t end() const { return slots / 2 << 32; }
  /// The most that the position may advance from one round to the next.
  Expr lineStep() const;

  void prefetch(Expr position, int64_t stream) const;
  /// As many rounds as lie between two positions.
  void prefetchBetween(Expr from, Expr to) const;

  /// A whole number of vectors.
  const int64_t slots;

private:
  const Task &task;
  /// [slot][K or V]
  Buffer addresses;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_KEYSTREAMS_H
