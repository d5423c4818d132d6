// The tables and sums whose last index is the key, such as a dense bias and its
// gradient. A row of a tile meets a run of their elements.

#ifndef ATTN_BACKEND_CPU_BACKWARD_RUNS_H
#define ATTN_BACKEND_CPU_BACKWARD_RUNS_H

#include "lib/Backend/CPU/Backward/Tile.h"
#include "lib/Backend/Shared/Dependences.h"
#include "lib/Backend/Shared/PairCode.h"

namespace attn::cpu {

class Runs {
public:
  Runs(const Tile &tile, const PairCode &code, const Dependences &dependences);

  /// Whether every run is contiguous, and as long as the tile.
  Expr areRegular() const;

  /// Where that holds: the place of a group's elements, if `op` meets a run.
  std::optional<Place> locate(mlir::Operation *op, mlir::IRMapping &known,
                              Expr slot) const;
  /// Likewise, adds the group's elements of all tables to `known`.
  void load(mlir::IRMapping &known, Expr slot) const;

  /// Asks for the sums' or else the tables' elements for a register tile. A run
  /// is too short for the hardware to see the next one coming.
  void prefetch(const Queries &queries, Expr row, Expr slot, bool ofSums) const;

private:
  struct Run {
    Strided memory;
    /// All but the key.
    mlir::ValueRange indices;
    bool variesWithQuery;
  };

  Place locate(const Run &run, mlir::IRMapping &known, Expr slot) const;

  const Tile &tile;
  const PairCode &code;
  llvm::MapVector<mlir::Operation *, Run> runs;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_RUNS_H
