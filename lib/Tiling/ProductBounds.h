// How large the product of a query and any key can be, without forming it.

#ifndef ATTN_TILING_PRODUCTBOUNDS_H
#define ATTN_TILING_PRODUCTBOUNDS_H

#include "lib/Tiling/Grid.h"

namespace attn {

/// Subtracts `factor · ‖q‖ · max ‖k‖` from each row's element of `rows`. It
/// leaves out keys that hold NaN, as those count as hidden. K is not paged.
void subtractProductBounds(const Buffers &buffers, double factor,
                           mlir::Value rows);

} // namespace attn

#endif // ATTN_TILING_PRODUCTBOUNDS_H
