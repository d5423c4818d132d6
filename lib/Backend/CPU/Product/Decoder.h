// Weights that a product computes from what is stored.

#ifndef ATTN_BACKEND_CPU_PRODUCT_DECODER_H
#define ATTN_BACKEND_CPU_PRODUCT_DECODER_H

#include "lib/Backend/CPU/Product/Plan.h"

namespace attn::cpu {

class InputBlock;

struct RunOfColumns {
  const PanelShape &panel;
  const ProductPlan &plan;
  const InputBlock &input;
  /// The number of an output, and a column of it.
  Expr output, firstColumn;
};

/// The weights of one run. Few rows multiply them as they are computed, and
/// many read a copy that stays in the cache.
class Decoder {
public:
  /// Takes one register of a panel. `offset` counts columns from the run's
  /// first.
  using Store = llvm::function_ref<void(Expr weights, Expr offset, Expr word)>;

  virtual ~Decoder() = default;

  /// Sets `sums[row][offset]` to whole sums.
  virtual void multiply(Expr rows, Expr columns, const Buffer &sums) const = 0;
  /// Hands over words [begin, end) of `columns`, which are whole panels, and
  /// perhaps more words, up to a whole step.
  virtual void decode(Expr columns, Expr begin, Expr end,
                      Store store) const = 0;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_DECODER_H
