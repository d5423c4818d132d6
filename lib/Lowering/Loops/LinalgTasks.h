// Replaces linalg ops on buffers by one-dimensional scf.forall loops. Each
// element is reduced by one task in a fixed order, so no result depends on the
// number of threads.

#ifndef ATTN_LOWERING_LOOPS_LINALGTASKS_H
#define ATTN_LOWERING_LOOPS_LINALGTASKS_H

#include "lib/Backend/CPU/Simd.h"
#include "lib/Lowering/Loops/RowGroups.h"

namespace attn {

/// A task computes one output element, as a GPU wants.
void replaceWithElementTasks(mlir::linalg::LinalgOp op);

/// A task computes a run of output elements, in vectors if there is a `simd`.
void replaceWithRunTasks(mlir::linalg::LinalgOp op,
                         std::optional<cpu::Simd> simd);

/// A task takes a few rows through all the ops of the group.
void replaceWithRowTasks(const RowGroup &group, const cpu::Simd &simd);

} // namespace attn

#endif // ATTN_LOWERING_LOOPS_LINALGTASKS_H
