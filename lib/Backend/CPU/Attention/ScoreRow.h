// The scores of the `dots` key loop.

#ifndef ATTN_BACKEND_CPU_ATTENTION_SCOREROW_H
#define ATTN_BACKEND_CPU_ATTENTION_SCOREROW_H

#include "lib/Backend/CPU/Attention/TermTable.h"
#include "lib/Backend/CPU/Tables.h"

namespace attn::cpu {

/// One row's scores, with keys along the lanes. Its level fills a vector, and
/// its total stays spread over one.
class ScoreRow : public ScoreTile {
public:
  /// The scores, and then the weights, replace the first of `products`.
  ScoreRow(const Task &task, llvm::ArrayRef<Buffer> products,
           const TermTable &terms, Expr row, const Keys &keys);

  /// Returns the reduction of the tile's terms, if the op has one.
  Expr applyScoreAndMask();

  Rows maxOfRows(const Rows &floor) override;
  Rows weighAndSum(const Rows &sums,
                   llvm::function_ref<Expr(Expr, size_t)> weigh) override;

private:
  KeyLanesReader readerAt(Expr slot) const;
  mlir::IRMapping recall(mlir::Region &region) const;

  const Task &task;
  Builder &b;
  int64_t lanes;
  llvm::ArrayRef<Buffer> products;
  const Buffer &scores;
  const TermTable &terms;
  Expr row;
  Keys keys;
  Expr top;
  Exprs coordinates;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_SCOREROW_H
