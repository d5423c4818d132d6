// Looks for the points of a tensor at which a hazard is bad.
//
// Few points are visited. The host bounds the hazards over the whole tensor,
// from sizes alone, and starts no task if none can be bad. Each task bounds
// them over its tile, and halves only the boxes that leave doubt.

#ifndef ATTN_CHECKS_SEARCH_H
#define ATTN_CHECKS_SEARCH_H

#include "lib/Analysis/RegionValues.h"
#include "lib/Checks/Hazards.h"

namespace attn {

struct SearchSpace {
  /// One for each coordinate of the region.
  Exprs sizes;
  /// The coordinates before this one are a batch, whose entries are unrelated.
  size_t firstInTile;
  /// The side of a task's tile, a power of two.
  int64_t tile;
};

/// Fails the call where one of `hazards`, which are values of `block`, is bad.
void emitSearch(Builder &b, RegionValues &values, mlir::Block &block,
                const SearchSpace &space, llvm::ArrayRef<Hazard> hazards);

/// Whether a scalar comes from a tensor's data, which host code cannot read.
bool dependsOnData(mlir::Value value);

/// Emits `body` into a region that later passes keep together.
void inCheckRegion(Builder &b, llvm::function_ref<void()> body);

} // namespace attn

#endif // ATTN_CHECKS_SEARCH_H
