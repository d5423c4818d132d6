// What the `lanes` key loop asks the caches for. Requests are spread evenly
// over the products, since a burst of them would stall.

#ifndef ATTN_BACKEND_CPU_ATTENTION_LOOKAHEAD_H
#define ATTN_BACKEND_CPU_ATTENTION_LOOKAHEAD_H

#include "lib/Backend/CPU/Attention/KeyStreams.h"

namespace attn::cpu {

/// One panel's share: its part of the next keys, the next panel's queries on
/// the first step, and its own output near the last.
class Lookahead {
public:
  /// How one product goes through its part of the panel's keys.
  struct Pace {
    /// Asks for the lines that go with `work`, after so much is `done`.
    void prefetch(Expr done, Term work) const;

    const KeyStreams &streams;
    /// Positions in the streams.
    Expr first, perWork;
  };

  /// The panel has `height` rows.
  Lookahead(const Task &task, const KeyStreams &streams, const Step &step,
            Expr firstRow, int64_t height);

  /// `work` is that of the whole product, in any unit.
  Pace paceScores(Expr work) const;
  Pace paceValues(Expr work) const;

  /// For one of the `blocks` in which the panel makes its scores.
  void prefetchRows(Expr block, Expr blocks) const;

private:
  Expr shareOfValues() const;
  Pace pace(Expr skipped, Expr share, Expr work) const;

  const Task &task;
  const KeyStreams &streams;
  const Step &step;
  Expr firstRow;
  int64_t height;
  /// How far the streams advance for each row.
  Expr perRow;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_LOOKAHEAD_H
