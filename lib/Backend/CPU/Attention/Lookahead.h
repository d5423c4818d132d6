// What the `lanes` key loop asks the caches for. Requests are spread evenly
// over the products of Q and K, since a burst of them would stall.

#ifndef ATTN_BACKEND_CPU_ATTENTION_LOOKAHEAD_H
#define ATTN_BACKEND_CPU_ATTENTION_LOOKAHEAD_H

#include "lib/Backend/CPU/Attention/Task.h"

namespace attn::cpu {

/// One panel's share: its part of the next keys, the next panel's queries on
/// the first step, and its own output on the last.
class Lookahead {
public:
  /// The panel has `height` rows, and makes its products in `blocks` turns.
  Lookahead(const Task &task, const Step &step, Expr firstRow, int64_t height,
            Expr blocks);

  void prefetch(Expr block) const;

private:
  /// Rows or slots, of which each block takes a few.
  struct Span {
    Span(Expr begin, Expr end, Expr blocks);
    void forShare(Expr block, llvm::function_ref<void(Expr)> visit) const;

    Expr begin, end, perBlock;
  };

  const Task &task;
  const Step &step;
  Span queries, outputs, keys;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_LOOKAHEAD_H
