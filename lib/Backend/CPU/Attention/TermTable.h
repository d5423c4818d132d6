// The terms of regions that vary with the row alone or with the key alone, such
// as a row's statistic or a token's gate. Scalar code computes each of them
// once, and the key loops load them.

#ifndef ATTN_BACKEND_CPU_ATTENTION_TERMTABLE_H
#define ATTN_BACKEND_CPU_ATTENTION_TERMTABLE_H

#include "lib/Backend/CPU/Attention/Task.h"
#include "lib/Backend/Shared/Dependences.h"

namespace attn::cpu {

class TermTable {
public:
  /// A position is a row of the task, or a slot of the key tile.
  static TermTable ofRows(const Task &task);
  static TermTable ofKeys(const Task &task);
  /// The others have the score's and the weight's terms.
  static TermTable ofMaskKeys(const Task &task);

  /// Fills a table of rows on the first step: without a key, a captured tensor
  /// may be empty.
  void fillRows(const Step &step) const;
  void fillKeys(const Keys &keys) const;

  /// Adds the terms of `region` to `known`: those of one position, or vectors
  /// for the group of positions that starts there.
  void recall(mlir::IRMapping &known, mlir::Region &region, Expr position,
              bool wholeGroup = false) const;

private:
  TermTable(const Task &task, llvm::ArrayRef<mlir::Region *> regions,
            int64_t positions, llvm::function_ref<bool(Dependence)> isWanted);

  void fill(Expr position, llvm::ArrayRef<Expr> row, Expr key) const;

  /// The terms that are stored as one type.
  struct Part {
    llvm::SmallVector<mlir::Value> terms;
    /// [group][term][lane]
    Buffer memory;
  };

  const Task &task;
  llvm::MapVector<mlir::Type, Part> parts;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_TERMTABLE_H
