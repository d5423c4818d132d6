// Lowers attn.accumulate. Where many pairs add to one element, their terms are
// summed in vectors first. How depends on what the indices vary with:
//
//   nothing     a slope, a scale     in a register, then in an f64
//   the query   a gate               in a register
//   the key     a gate               in a line, which is scattered after a step
//   the diagonal  T5's table         likewise
//   the pair    a dense bias         not at all
//
// What is scattered by a computed index may hit a few elements very often. It
// goes through a small cache of f64 sums.

#ifndef ATTN_BACKEND_CPU_BACKWARD_SUMS_H
#define ATTN_BACKEND_CPU_BACKWARD_SUMS_H

#include "lib/Backend/CPU/Backward/Terms.h"

namespace attn::cpu {

class Accumulation {
public:
  Accumulation(const Tile &tile, const PairCode &code,
               const Dependences &dependences, AccumulateOp op);

  void startRow();
  /// Adds a group's terms. `run` is where their elements lie, if that is known.
  void add(mlir::IRMapping &known, Expr terms, const Queries &queries, Expr row,
           Expr slot, const std::optional<Place> &run);
  void finishRow(mlir::IRMapping known) const;
  void finishStep(const Queries &queries) const;
  void finishTile() const;

  /// Along a row.
  Carried carried() { return {rowSum}; }

private:
  /// Clamped, in the sum.
  Exprs findIndices(mlir::IRMapping &known) const;
  void addElement(Expr term, Expr offset) const;
  void addThroughCache(Expr term, Expr offset) const;
  void evict(Expr entry) const;
  void scatter(mlir::IRMapping &known, Expr terms, Expr count) const;
  void addGroup(mlir::IRMapping &known, Expr terms, Expr slot) const;

  const Tile &tile;
  const PairCode &code;
  Builder &b;
  mutable AccumulateOp op;
  Strided sum;
  Buffer flat;
  Variation along;
  /// The one dimension that varies along a row, if its index is the key.
  std::optional<size_t> keyDimension;
  Expr rowSum;
  /// The line, or the f64.
  Buffer partial;
  /// The cache: each entry's offset in the sum, and what it owes to it.
  Buffer tags, owed;
  bool isCached = false;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_SUMS_H
