// The rows of a K or a V that has a load region.

#ifndef ATTN_BACKEND_CPU_ATTENTION_COMPUTEDROWS_H
#define ATTN_BACKEND_CPU_ATTENTION_COMPUTEDROWS_H

#include "lib/Backend/CPU/Attention/Task.h"
#include "lib/Emit/LoadCode.h"

namespace attn::cpu {

/// A `key` is an i32 within the operand.
class ComputedRows {
public:
  /// A table that holds something for each key.
  struct Source {
    ReadOp read;
    /// About how many one key has there.
    Expr bytes;
    /// Another read says where they lie, which may be far from the last key's.
    bool isIndirect;
  };

  /// None if the operand is stored.
  static std::optional<ComputedRows> of(const Task &task, unsigned operand);

  LoadLine lineOf(Expr key) const;
  /// One register of f32, with zeros past the row's end. Lane i is column
  /// `column + skip + step · i`, and `column` is a multiple of `multiple`.
  Expr load(const LoadLine &line, Expr column, int64_t multiple,
            int64_t skip = 0, int64_t step = 1) const;

  /// Whether the tables allow vector loads.
  Expr isContiguous(Expr key) const { return lineOf(key).isContiguous(); }
  /// For code that runs only where that is so.
  ComputedRows assumeContiguous() const;
  /// Emits `body` for both cases.
  void
  branchOnStride(Expr key, const Carried &carried,
                 llvm::function_ref<void(const ComputedRows &)> body) const;

  /// Visits a row `count` columns at a time. Where this is unrolled, most of a
  /// region's arithmetic on indices folds.
  void forEachColumn(int64_t count, const Carried &carried,
                     llvm::function_ref<void(Expr column)> body) const;

  /// As LoadLine says.
  bool sharesWordsInPairs() const;

  llvm::SmallVector<Source> listSources() const;
  /// The address at which a key's part of a source begins, as an i64.
  Expr addressOf(const Source &source, Expr key) const;

  Expr width;

private:
  ComputedRows(const Task &task, unsigned operand);
  Exprs pointOf(Expr key) const;

  const Task *task;
  unsigned operand;
  Exprs batch;
  LookUp lookUp;
  bool isKnownContiguous = false;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_COMPUTEDROWS_H
