// The factors of a product that a block computes by their load regions, one
// tile of the depth at a time.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_COMPUTEDFACTORS_H
#define ATTN_BACKEND_NVGPU_PRODUCT_COMPUTEDFACTORS_H

#include "lib/Backend/NVGPU/Loads/ComputedTile.h"
#include "lib/Backend/NVGPU/Product/Grid.h"

namespace attn::nvgpu {

class ComputedFactors {
public:
  /// For tiles of these sizes, which four warps fill. Their stored bytes take
  /// at most `room`. It emits nothing.
  ComputedFactors(ProductOp op, int rows, int columns, int depth, int room);

  int getStagingBytes() const { return inputBytes + weightBytes; }

  /// What a thread keeps of each factor between the two steps, which are those
  /// of ComputedTile.
  using Held = llvm::SmallVector<ComputedTile::Held, 0>;
  Held holdNothing(Builder &b) const;
  void request(const ProductTask &task, Expr step, Expr staging,
               Held &held) const;
  void convert(const ProductTask &task, Expr step, Expr staging,
               const Held &held, const SharedTile &input,
               const SharedTile &weights) const;

private:
  using Visit = llvm::function_ref<void(unsigned operand, Expr staging,
                                        ComputedTile::Locate)>;
  void forOwnFactors(const ProductTask &task, Expr step, Expr staging,
                     const Carried &carried, Visit visit) const;

  mutable ProductOp op;
  int depth, inputBytes = 0, weightBytes = 0;
  /// For the input and each weight; nothing for one that is stored.
  llvm::SmallVector<std::optional<ComputedTile>, 0> tiles;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_COMPUTEDFACTORS_H
