// How evenly the tasks of one call would fill a GPU.

#ifndef ATTN_INSPECT_BALANCE_H
#define ATTN_INSPECT_BALANCE_H

#include "dialect/AttnDialect.h"
#include "lib/Inspect/Evaluator.h"

namespace attn {

/// An estimate, in which each task goes to the multiprocessor that is free
/// first, and lasts as long as it has tiles of keys.
struct Balance {
  /// Nothing, if the tasks are too many to count or depend on a tensor's data.
  static std::optional<Balance> get(PartialOp op, unsigned multiprocessors,
                                    Evaluator &numbers);

  int64_t tasks = 0, keyTiles = 0;
  /// The multiprocessors that get any tile.
  int64_t busy = 0;
  /// The mean work of all multiprocessors, over that of the busiest.
  double evenness = 0;
};

} // namespace attn

#endif // ATTN_INSPECT_BALANCE_H
