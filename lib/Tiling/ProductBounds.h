// Whether a row's highest score outweighs the keys behind a finite mask. That
// takes a bound on the product of a query and any key.

#ifndef ATTN_TILING_PRODUCTBOUNDS_H
#define ATTN_TILING_PRODUCTBOUNDS_H

#include "lib/Fusion/PeelMasks.h"
#include "lib/Tiling/Grid.h"

namespace attn {

/// Takes from each highest score in `rows` what its products could add to the
/// ceiling of the `hidden` ones. It leaves out keys that hold NaN, as those
/// count as hidden. K is not paged.
void allowForProducts(AttentionOp op, const Buffers &buffers, Ceiling hidden,
                      mlir::Value rows);

/// After that, whether a hidden key could have weight in the row.
Expr isLow(Expr highest, Ceiling hidden);

} // namespace attn

#endif // ATTN_TILING_PRODUCTBOUNDS_H
