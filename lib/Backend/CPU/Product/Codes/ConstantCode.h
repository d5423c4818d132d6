// Runs part of a load region at compile time, a column of weights at a time.

#ifndef ATTN_BACKEND_CPU_PRODUCT_CODES_CONSTANTCODE_H
#define ATTN_BACKEND_CPU_PRODUCT_CODES_CONSTANTCODE_H

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Value.h"

#include <vector>

namespace attn::cpu {

/// The elements of a constant, through any reshapes. Null if it is none.
mlir::Attribute findElements(mlir::Value tensor);

/// One value of a region, as a function of the column and of the depth along
/// the sum. It outlives the IR. A number is an integer with its sign extended,
/// or the bits of a float.
class ConstantCode {
public:
  /// None unless `wanted` comes from constants by ops that this knows.
  /// `captures` maps the region's arguments to the operands of its op.
  static std::optional<ConstantCode> of(mlir::Value wanted, mlir::Value column,
                                        mlir::Value depth,
                                        const mlir::IRMapping &captures);

  /// The greatest size of aligned blocks of the depths below `count` within
  /// which the value cannot change, or 0 if it never does.
  int64_t findBlock(int64_t count) const;
  /// The stored bytes that it reads.
  llvm::SmallVector<llvm::ArrayRef<char>> getTables() const;
  /// The same for two that compute the same from the same bytes.
  std::vector<int64_t> getKey() const;

  struct Step {
    using Run = void (*)(const Step &, int64_t *results,
                         const int64_t *const *operands, size_t count);
    /// Null for a coordinate.
    Run run = nullptr;
    llvm::SmallVector<size_t, 3> operands;
    /// Of the result and of the first operand.
    int64_t bits = 64, operandBits = 64;
    /// A constant, or a comparison's predicate.
    int64_t number = 0;
    llvm::ArrayRef<char> table;
    llvm::SmallVector<int64_t> shape;
    bool usesColumn = false, usesDepth = false;
  };

  class Evaluator {
  public:
    /// Computes what all columns share.
    Evaluator(const ConstantCode &code, llvm::ArrayRef<int64_t> depths);
    /// The numbers at those depths, until the next call.
    llvm::ArrayRef<int64_t> operator()(int64_t column);

  private:
    friend ConstantCode;
    void run(size_t step);

    llvm::ArrayRef<Step> steps;
    std::vector<std::vector<int64_t>> values;
  };

private:
  std::vector<Step> steps;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_CODES_CONSTANTCODE_H
