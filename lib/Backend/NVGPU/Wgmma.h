// A warpgroup's asynchronous products of 64 rows, on tiles in shared memory.

#ifndef ATTN_BACKEND_NVGPU_WGMMA_H
#define ATTN_BACKEND_NVGPU_WGMMA_H

#include "lib/Backend/NVGPU/Fragment.h"

namespace attn::nvgpu {

/// Names a tile in shared memory to wgmma.
class Descriptor {
public:
  Descriptor(Expr offset, SwizzledLayout layout);

  /// The descriptors of the 32 bytes of columns, or the 16 rows, that `step`
  /// numbers.
  mlir::Value atColumns(int step) const;
  mlir::Value atRows(int step) const;

private:
  mlir::Value at(int bytes) const;

  SwizzledLayout layout;
  /// The address and the distance between panels, both in units of 16 bytes.
  Expr low;
};

/// Starts to add lhs · rhs to `sums`; attn.wgmma describes the operands.
void addProduct(Fragment &sums, mlir::Type type, mlir::ValueRange lhs,
                mlir::Value rhs, bool rhsRowsAreK, bool fromZero = false,
                mlir::Type rhsType = {});

/// Waits until at most `pending` groups of products are in flight. `results`
/// must come from an earlier group, and may be read afterwards.
void waitForProducts(const Carried &results, Builder &b, int pending);

/// A barrier for the first warpgroup alone.
void syncProducers(Builder &b);

/// Lowers attn.wgmma and attn.wgmma_wait to inline PTX.
void populateWgmmaPatterns(mlir::RewritePatternSet &patterns);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_WGMMA_H
