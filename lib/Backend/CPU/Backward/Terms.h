// The parts of the regions that vary along only one direction of a tile: with
// the key, as a token's gate does, or from diagonal to diagonal, as T5's bias
// does. One line of values then serves every row, and one line of sums takes
// every row's gradients.

#ifndef ATTN_BACKEND_CPU_BACKWARD_TERMS_H
#define ATTN_BACKEND_CPU_BACKWARD_TERMS_H

#include "lib/Backend/CPU/Backward/Tile.h"
#include "lib/Backend/Shared/Dependences.h"
#include "lib/Backend/Shared/PairCode.h"

namespace attn::cpu {

/// What a value that depends on no score is a function of.
enum class Variation : uint8_t { Nothing, Query, Key, Diagonal, Pair };

Variation variationOf(Dependence on);

/// A line has a position for each key of a step, or for each diagonal. The
/// position is the slot in the last row.
struct Line {
  Line(const Tile &tile, const Queries &queries, Variation along);

  static Buffer allocate(const Tile &tile, mlir::Type element);
  Expr positionOf(Expr row, Expr slot) const {
    return isDiagonal ? lastRow - row + slot : slot;
  }

  bool isDiagonal;
  Expr lastRow, length;
};

class Terms {
public:
  Terms(const Tile &tile, const PairCode &code, const Dependences &dependences);

  /// Fills the lines for a step.
  void fill(const Queries &queries) const;
  /// What is known of a row before its first key.
  mlir::IRMapping computeRow(const Queries &queries, Expr row) const;
  /// Adds what is known of a group of that row.
  void recall(mlir::IRMapping &known, const Queries &queries, Expr row,
              Expr slot) const;

private:
  struct Tabulated {
    mlir::Value term;
    Variation along;
    Buffer line;
  };

  const Tile &tile;
  const PairCode &code;
  /// They do not vary, or only with the query.
  mlir::IRMapping constants;
  llvm::SmallVector<mlir::Value> ofRows;
  llvm::SmallVector<Tabulated> tabulated;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_TERMS_H
