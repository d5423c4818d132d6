// A matrix in shared memory: how a block fills it, and how a warp multiplies by
// it with mma.sync.

#ifndef ATTN_BACKEND_NVGPU_SHAREDTILE_H
#define ATTN_BACKEND_NVGPU_SHAREDTILE_H

#include "lib/Backend/NVGPU/Fragment.h"

namespace attn::nvgpu {

struct SharedTile {
  /// Starts a copy by `threads` adjacent threads, of each row from the address
  /// that `rowPointer` gives. A row for which `exists` is false becomes zeros,
  /// and so does what lies past `rowBytes`, which is the layout's unless given.
  void copyAsync(int threads, llvm::function_ref<Expr(Expr row)> rowPointer,
                 llvm::function_ref<Expr(Expr row)> exists = nullptr,
                 std::optional<Expr> rowBytes = {}) const {
    copyRowsAsync(layout.rows, threads, rowPointer, exists, rowBytes);
  }

  /// The same for the first `rows` rows alone.
  void copyRowsAsync(int rows, int threads,
                     llvm::function_ref<Expr(Expr row)> rowPointer,
                     llvm::function_ref<Expr(Expr row)> exists = nullptr,
                     std::optional<Expr> rowBytes = {}) const;

  /// The rows that one thread asks `rowPointer` for, in order.
  static Exprs rowsCopiedBy(Expr thread, int threads, int rows);

  /// The tile from a row on, which is a multiple of the swizzle's period.
  SharedTile fromRow(Expr row) const {
    return {layout, offset + row * SwizzledLayout::panelBytes, type};
  }
  /// The tile from one of its panels on.
  SharedTile fromPanel(Term panel) const {
    Expr count = panel.materialize(offset.builder(), offset.type());
    return {layout, offset + count * layout.panelSize(), type};
  }

  /// The address of any element.
  Expr pointerTo(Expr row, Expr column) const;
  /// An ldmatrix of the lanes' chunks, moved by `step`; see `offsetOf`.
  Exprs loadMatrices(Position<Expr> chunk, Position<int> step,
                     bool transposed = false) const;

  /// One product covers 32 bytes of a row.
  int steps() const { return (layout.rowBytes + 31) / 32; }

  SwizzledLayout layout;
  /// In bytes, i32.
  Expr offset;
  mlir::Type type;
};

class WarpProducts {
public:
  /// With `tf32`, an f32 operand is rounded, for one product in place of three.
  /// If the right side `isRightExact` in tf32, two products do the work of
  /// three.
  WarpProducts(Expr lane, bool tf32, bool isRightExact = false)
      : lane(lane), tf32(tf32), isRightExact(isRightExact) {}

  /// The A operand of one block of 16 rows, `step` steps after `panel`.
  using LoadOperand =
      llvm::function_ref<Exprs(int rowBlock, Expr panel, int step)>;

  /// Such an operand out of the rows of `tile` from `firstRow` on.
  Exprs loadOperand(const SharedTile &tile, Expr firstRow, int rowBlock,
                    Expr panel, int step) const;

  /// The bytes of each row that a product covers.
  struct Span {
    int begin, end;
  };

  /// lhs · rhsᵀ, for a left side of `rows` rows, and the right side's first
  /// `columns` rows or all. The rows' other elements may be anything.
  Fragment multiplyTransposed(int rows, LoadOperand lhs, const SharedTile &rhs,
                              Span span, std::optional<int> columns = {}) const;

  /// What a product takes of its right side. The rest counts as 0.
  struct Part {
    int firstColumn, endColumn;
    bool isFiniteAlone;
  };

  /// sums += lhs · rhs. The left side is rounded to the right side's type.
  void addProduct(Fragment &sums, Fragment &lhs, const SharedTile &rhs,
                  Part part = {0, INT_MAX, false}) const;

  /// sums += lhs · rhsᵀ, for a right side of f32.
  void addTransposedProduct(Fragment &sums, Fragment &lhs,
                            const SharedTile &rhs) const;

  /// sums += lhs · rhs or lhs · rhsᵀ, over the 32 bytes of the left side's rows
  /// that `step` numbers. They lie in its first panel.
  void addSharedStep(Fragment &sums, const SharedTile &lhs,
                     const SharedTile &rhs, bool transposed, Expr step) const;

  /// sum += lhs · rhs for one block, from the registers of both operands.
  void addBlock(mlir::Type type, llvm::MutableArrayRef<Expr> sum,
                llvm::ArrayRef<Expr> lhs, llvm::ArrayRef<Expr> rhs) const {
    multiplyAdd(type, sum, split(type, lhs), splitRight(type, rhs));
  }

private:
  /// The registers of one operand of mma.sync. An f32 is split into two tf32
  /// numbers, `high` and the `low` that rounding left over.
  struct Operand {
    Exprs high, low;
  };

  Operand split(mlir::Type type, llvm::ArrayRef<Expr> registers) const;
  Operand splitRight(mlir::Type type, llvm::ArrayRef<Expr> registers) const;
  static void multiplyAdd(mlir::Type type, llvm::MutableArrayRef<Expr> sum,
                          const Operand &lhs, const Operand &rhs);
  void addToPair(Fragment &sums, int n, llvm::ArrayRef<Operand> left,
                 mlir::Type type, llvm::ArrayRef<Expr> pair) const;
  void addStep(Fragment &sums, LoadOperand lhs, const SharedTile &rhs,
               Expr panel, int step, Span inStep) const;
  Expr keepSpan(Expr bits, int chunk, Span inStep) const;
  Expr keepPart(Expr numbers, mlir::Type type, int block, Part part) const;
  void addF32Product(Fragment &sums, Fragment &lhs, const SharedTile &rhs,
                     Part part) const;

  Expr lane;
  bool tf32, isRightExact;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_SHAREDTILE_H
