// What is known at compile time about the values of a score or mask region.

#ifndef ATTN_ANALYSIS_REGIONVALUES_H
#define ATTN_ANALYSIS_REGIONVALUES_H

#include "dialect/AttnDialect.h"
#include "dialect/Axes.h"
#include "mlir/Interfaces/InferIntRangeInterface.h"

namespace attn {

/// The axis of the score matrix that a task walks along. It owns a tile of the
/// other.
enum class Streamed : uint8_t { Keys, Queries };

class RegionValues {
public:
  /// `region` belongs to an attn.attention with `rank` coordinates.
  RegionValues(mlir::Region &region, unsigned rank);
  /// `region` takes `scoreCount` scores, `rank` coordinates, and `captures`.
  /// Where queries are streamed, the matrix is seen transposed: the query and
  /// the key trade places in all that follows.
  RegionValues(mlir::Region &region, unsigned scoreCount, unsigned rank,
               mlir::ValueRange captures, Streamed streamed = Streamed::Keys);

  llvm::ArrayRef<mlir::BlockArgument> getCoordinates() const {
    return coordinates;
  }
  mlir::Value getQuery() const { return atRows(coordinates); }
  mlir::Value getKey() const { return coordinates.back(); }
  /// What the op passes for `value`, if that is the argument of a capture.
  mlir::Value getCapture(mlir::Value value) const;

  bool uses(mlir::Value value, mlir::Value argument);
  bool usesKey(mlir::Value value) { return uses(value, getKey()); }
  bool usesScore(mlir::Value value);

  /// Whether `value` is read from a table with a float for each head, query and
  /// key. Scanning that for hidden tiles would cost as much as using it.
  bool isDenseBias(mlir::Value value) const;

  /// Whether the region reads a table along both queries and keys.
  bool readsMatrix();

  /// Bounds on an integer of the region, or on one that it captures.
  mlir::ConstantIntRanges getBounds(mlir::Value value) {
    return findBounds(value).range;
  }
  /// Whether an integer is strictly between the least and the greatest i32.
  bool fitsI32(mlir::Value value);
  /// Whether the rule for an integer's op knows it on any operands.
  bool isAlwaysKnown(mlir::Value value) { return findBounds(value).isKnown; }

private:
  struct Bounds {
    mlir::ConstantIntRanges range;
    bool isKnown = false;
  };

  Bounds findBounds(mlir::Value value);
  Bounds inferBounds(mlir::Value value);

  mlir::Region &region;
  llvm::SmallVector<mlir::Value> captures;
  llvm::ArrayRef<mlir::BlockArgument> scores;
  llvm::SmallVector<mlir::BlockArgument> coordinates;
  llvm::DenseMap<std::pair<mlir::Value, mlir::Value>, bool> dependences;
  llvm::DenseMap<mlir::Value, Bounds> bounds;
};

} // namespace attn

#endif // ATTN_ANALYSIS_REGIONVALUES_H
