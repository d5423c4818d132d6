// Which keys a tile of queries can see, as intervals computed at run time.
//
// The mask is read as a formula of and, or and not over comparisons. A
// comparison whose one side rises or falls with the key is solved for the key:
// `query − key < 512` gives `key > query − 512`. The lowest query of the tile
// then gives the keys that some row may see, and the highest those that every
// row sees. Any other term may be true anywhere and is sure to be nowhere.
//
// Which queries see a tile of keys is the same question about the transposed
// matrix. With `Streamed::Queries`, read "query" for "key" here and in KeyPlan,
// and take a row to be a key.

#ifndef ATTN_TILING_MASKANALYSIS_H
#define ATTN_TILING_MASKANALYSIS_H

#include "lib/Analysis/RangeEmitter.h"

namespace attn {

/// The keys from `begin` up to `end`, within those that exist. It is empty if
/// `end` is not above `begin`.
struct Interval {
  Expr begin, end;
};

/// Longer lists are merged or cut short, which only loses precision.
constexpr size_t kMaxIntervals = 4;

/// Short lists of intervals, in no order and perhaps overlapping.
struct VisibleKeys {
  /// No row sees a key outside these.
  llvm::SmallVector<Interval> possible;
  /// Every row sees every key inside these.
  llvm::SmallVector<Interval> certain;
};

class MaskAnalysis {
public:
  /// `op` is on memrefs and has a mask.
  explicit MaskAnalysis(AttentionOp op)
      : MaskAnalysis(op.getMask(), op.getRank(), op.getCaptures()) {}
  /// `mask` takes `rank` coordinates and `captures`, which are no tensors.
  MaskAnalysis(mlir::Region &mask, unsigned rank, mlir::ValueRange captures,
               Streamed streamed = Streamed::Keys);
  /// Nothing if `mask` is empty.
  static std::optional<MaskAnalysis> of(mlir::Region &mask, unsigned rank,
                                        mlir::ValueRange captures,
                                        Streamed streamed = Streamed::Keys);

  /// Whether some term narrows the keys down to intervals.
  bool hasIntervals() const { return solvedTerms > 0; }
  /// Whether some other term is worth testing tile by tile.
  bool needsTileTests() const { return testableTerms > 0; }
  /// Whether the mask depends on a coordinate of the score matrix.
  bool uses(unsigned coordinate);
  bool readsMatrix() { return values.readsMatrix(); }

  /// The intervals for the rows in `rows`, among `keys` keys.
  VisibleKeys emitIntervals(llvm::ArrayRef<Range> rows, Expr keys);

  /// An emitter for `rows` that has written all that no key affects.
  RangeEmitter prepareTileTests(Builder &b, llvm::ArrayRef<Range> rows);
  /// Whether the mask holds for all, and perhaps for any, of a tile.
  Range emitTileTest(const RangeEmitter &rows, Expr firstKey, Expr lastKey);

private:
  RegionValues values;
  mlir::Value visible;
  unsigned solvedTerms = 0, testableTerms = 0;
};

} // namespace attn

#endif // ATTN_TILING_MASKANALYSIS_H
