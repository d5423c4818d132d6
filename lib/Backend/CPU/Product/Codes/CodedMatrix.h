// Constant weights whose load region comes to `(code − zero) · scale`, where
// the code is a small integer and the other two change only from block to
// block. How the region finds the three does not matter.

#ifndef ATTN_BACKEND_CPU_PRODUCT_CODES_CODEDMATRIX_H
#define ATTN_BACKEND_CPU_PRODUCT_CODES_CODEDMATRIX_H

#include "lib/Backend/CPU/Product/Codes/ConstantCode.h"
#include "lib/Backend/CPU/Product/Codes/Layout.h"
#include "lib/Emit/WeightStore.h"

namespace attn::cpu {

/// It outlives the IR.
class CodedMatrix {
public:
  static std::optional<CodedMatrix> find(ProductOp op, unsigned weight);

  CodeLayout getLayout() const { return {format, inputIsBytes}; }
  /// Words, which are typed f32.
  mlir::ShapedType getType() const;
  /// Hands over some slabs at a time.
  void operator()(PieceSink sink) const;

  /// The stored bytes that it replaces.
  llvm::SmallVector<llvm::ArrayRef<char>> getTables() const;
  /// The same for two that come to the same slabs.
  std::vector<int64_t> getKey() const;

  /// A plane of each column has the bytes of one row of a table, but for the
  /// bits that are set in `flipped`.
  struct Copy {
    Plane plane;
    uint8_t flipped;
  };
  std::optional<Copy> findCopy(llvm::ArrayRef<char> table) const;

  int64_t columns = 0;

private:
  class ColumnWriter;

  bool chooseFormat(int64_t leastCode, int64_t greatestCode);
  llvm::SmallVector<int64_t> listBlocks() const;
  double readZero(int64_t number) const;

  mlir::MLIRContext *context = nullptr;
  int64_t depth = 0;
  bool inputIsBytes = false, zeroIsFloat = false;
  std::optional<ConstantCode> code, zero, scale;
  /// What the packed code 0 stands for.
  int64_t lowest = 0;
  Codes format = {};
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_CODES_CODEDMATRIX_H
