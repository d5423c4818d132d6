// What the values of a region of attn.partial vary with. A back end uses it to
// compute a term once for a row or for a key, rather than for each score.

#ifndef ATTN_BACKEND_SHARED_DEPENDENCES_H
#define ATTN_BACKEND_SHARED_DEPENDENCES_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Within one tile.
struct Dependence {
  /// `score` stands for any argument before the coordinates.
  bool score = false, key = false, query = false, head = false;
  /// The reads of tables on the way to the value, counted up to two.
  int reads = 0;
  /// There is an elementary function, a slow division or a hash on that way.
  bool hasFunction = false;
  /// If set, the value is `key · k + query · q` plus a function of their
  /// difference. The sum may wrap around, so only additions carry it on.
  std::optional<std::pair<int64_t, int64_t>> slopes = std::pair(0, 0);

  bool isOnDiagonals() const {
    return slopes && slopes->first == -slopes->second;
  }
};

class Dependences {
public:
  /// `region` is the score, the mask or the weight of `op`, and may be empty.
  Dependences(PartialOp op, mlir::Region &region)
      : Dependences(region, op.getRank(), op.getCaptures().size(),
                    op.getHeads() != nullptr) {}
  /// `region` ends in `rank` coordinates and that many `captures`.
  Dependences(mlir::Region &region, unsigned rank, size_t captures,
              bool hasHeads = false);

  Dependence of(mlir::Value value) const { return known.lookup(value); }
  /// Of anything that is computed from all these.
  Dependence of(mlir::ValueRange values) const;
  bool isKey(mlir::Value value) const { return value == key; }

  /// The results of ops that are `wanted` and nearest to what the region
  /// yields or accumulates. The search does not pass those, nor the `skipped`
  /// values.
  llvm::SmallVector<mlir::Value>
  findLargest(llvm::function_ref<bool(mlir::Value)> wanted,
              llvm::ArrayRef<mlir::Value> skipped = {}) const;

private:
  Dependence combine(mlir::Operation &op) const;

  mlir::Region &region;
  mlir::Value key;
  llvm::DenseMap<mlir::Value, Dependence> known;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_DEPENDENCES_H
