// The requests that bring the next key tile into the caches.
//
// A core reads memory fastest when several sequential streams keep it busy all
// the time: on Zen 3, four are half as fast again as one. So both halves of the
// next K and of the next V are asked for together, a line of each in a *round*,
// and key loops spread the rounds evenly over both their products. For a matrix
// that is computed, the streams are those of the tables that it reads.

#ifndef ATTN_BACKEND_CPU_ATTENTION_KEYSTREAMS_H
#define ATTN_BACKEND_CPU_ATTENTION_KEYSTREAMS_H

#include "lib/Backend/CPU/Attention/ComputedRows.h"

namespace attn::cpu {

/// Visits the offsets of a tile's rows in K and V, reading a page table once
/// for each page. The last key fills the `slots` past the tile's end.
void forEachKeyRow(
    const Task &task, const Keys &keys, int64_t slots,
    llvm::function_ref<void(Expr slot, Expr keyRow, Expr valueRow)> visit);

/// A *position* is a place in the streams: a slot of the tile's first part,
/// with 32 bits after the point.
class KeyStreams {
public:
  explicit KeyStreams(const Task &task);

  void aimAt(const Keys &next) const;
  /// Where keys lie in pages, asks for a few lines of a tile further on, about
  /// one in each 4 KiB. This starts the address translation, and the hardware's
  /// own prefetcher.
  void touch(const Keys &keys) const;

  int64_t count() const { return parts * std::ssize(streamed); }
  /// The position at which the streams end.
  int64_t end() const { return slots / parts << 32; }
  /// The most that the position may advance from one round to the next.
  Expr lineStep() const;

  void prefetch(Expr position, int64_t stream) const;
  /// As many rounds as lie between two positions.
  void prefetchBetween(Expr from, Expr to) const;

  /// A whole number of vectors.
  const int64_t slots;

private:
  struct Source {
    unsigned operand;
    /// Of one key.
    Expr bytes;
    /// Unless the operand is stored.
    std::optional<ComputedRows::Source> table;
  };

  void addSources(unsigned operand, const Matrix &matrix);
  /// A stored operand needs the offset of the key's row.
  Expr addressOf(const Source &source, Expr key, Expr keyRow = {},
                 Expr valueRow = {}) const;

  const Task &task;
  /// By the number of the operand.
  std::array<std::optional<ComputedRows>, 3> computed;
  /// A source with only a few bytes for each key is asked for all at once.
  llvm::SmallVector<Source> streamed, scattered;
  /// Into how many streams each source is cut.
  int64_t parts;
  /// [slot][source]
  Buffer addresses;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_KEYSTREAMS_H
