// The body of a linalg op on buffers, for several points of one loop at once.

#ifndef ATTN_BACKEND_CPU_LOOPS_VECTORBODY_H
#define ATTN_BACKEND_CPU_LOOPS_VECTORBODY_H

#include "lib/Backend/CPU/Simd.h"
#include "lib/Emit/Strided.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/IRMapping.h"

namespace attn::cpu {

/// Lane i is the point `i` steps along `loop`. The strides of the buffers
/// decide only how lanes are loaded, so they change no bit of a result.
class VectorBody {
public:
  /// Whether every op of the body has a form on vectors.
  static bool supports(mlir::linalg::LinalgOp op);
  /// How `op` adds a term to its one output, if the order does not matter.
  static std::optional<mlir::vector::CombiningKind>
  findCombiner(mlir::linalg::LinalgOp op);

  /// `point` is the caller's, which sets it for all loops but `loop`.
  VectorBody(Builder &b, mlir::linalg::LinalgOp op, unsigned loop,
             const Simd &simd, Exprs &point);

  /// Calls `body` for each vector of points from `begin`, a multiple of the
  /// lanes, up to `end`.
  void forEachVector(Expr begin, Expr end, const Carried &carried,
                     llvm::function_ref<void()> body);

  /// Writes what all lanes share, ahead of the loop over vectors.
  void evaluateShared();
  /// Updates `outputs` by the rest of the body.
  void evaluate(Exprs &outputs);

  /// Zeros if the body ignores the operand.
  Expr load(mlir::OpOperand &operand);
  void store(Expr vector, mlir::OpOperand &operand);

  /// Partial results that hold no term yet.
  Expr neutral();
  /// `updated` in the lanes that lie before the end, and else `old`.
  Expr whereActive(Expr updated, Expr old);

private:
  bool varies(mlir::Value value) const { return varying.contains(value); }
  Expr lookUp(mlir::Value value) { return {b, values.lookupOrDefault(value)}; }
  Expr vectorOf(mlir::Value value);
  Expr activeLanes();
  Expr isContiguous(Expr step);
  Exprs indicesOf(mlir::OpOperand &operand);
  Expr stepOf(const Strided &memory, mlir::OpOperand &operand);
  Expr loadLanes(const Strided &memory, Expr first, Expr contiguous,
                 llvm::function_ref<Expr(Expr)> offsetOfLane);
  Expr loadAlong(const Strided &memory, mlir::ValueRange indices);
  Expr gather(mlir::memref::LoadOp load);
  void evaluate(mlir::Operation &inner);

  Builder &b;
  mlir::linalg::LinalgOp op;
  unsigned loop;
  Simd simd;
  Exprs &point;
  /// How many lanes of the current vector lie before the end.
  Expr count;
  llvm::DenseSet<mlir::Value> varying;
  mlir::IRMapping values;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_LOOPS_VECTORBODY_H
