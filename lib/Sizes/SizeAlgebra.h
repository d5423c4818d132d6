// Sizes as polynomials in the dimensions of the function's arguments, so that
// `batch · 48 · tokens / (12 · tokens)` is seen to be `4 · batch`.

#ifndef ATTN_SIZES_SIZEALGEBRA_H
#define ATTN_SIZES_SIZEALGEBRA_H

#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <map>

namespace attn {

/// A polynomial in numbered unknowns. Its coefficients wrap around as i64 does.
class Polynomial {
public:
  /// The unknowns of one term, highest first.
  using Monomial = std::vector<unsigned>;

  Polynomial(int64_t number = 0) { add({}, number); }
  static Polynomial unknown(unsigned number);

  Polynomial operator+(const Polynomial &other) const;
  Polynomial operator-(const Polynomial &other) const;
  Polynomial operator*(const Polynomial &other) const;
  bool operator==(const Polynomial &) const = default;
  bool operator<(const Polynomial &other) const { return terms < other.terms; }

  /// The quotient, if there is no remainder.
  std::optional<Polynomial> divide(const Polynomial &divisor) const;
  std::optional<int64_t> asConstant() const;
  /// Whether it is small enough to compute with.
  bool isSmall() const;

  std::map<Monomial, int64_t> terms;

private:
  void add(const Monomial &monomial, int64_t coefficient);
};

class SizeAlgebra {
public:
  explicit SizeAlgebra(mlir::func::FuncOp function);

  /// Learns which sizes the function requires to be equal, and rewrites its
  /// arithmetic on sizes so that equal ones are one value.
  void simplify();

  Polynomial of(Extent extent);
  Polynomial of(mlir::OpFoldResult number);

  /// Whether all its unknowns are dimensions of arguments.
  bool isSymbolic(const Polynomial &size) const;
  /// An index, written at the start of the function. `size` must be symbolic.
  mlir::OpFoldResult emit(Builder &b, const Polynomial &size);

  /// Drops what is known of ops, which a rewrite may have erased since.
  void forgetOps();

private:
  using Source = std::pair<mlir::Value, int64_t>;

  Polynomial remember(Source source,
                      llvm::function_ref<std::optional<Polynomial>()> compute);
  std::optional<Polynomial> compute(Extent extent);
  std::optional<Polynomial> compute(mlir::Operation *op);
  std::optional<Polynomial> compare(mlir::arith::CmpIOp op);
  std::optional<Polynomial> compute(mlir::AffineExpr expr,
                                    mlir::affine::AffineApplyOp op);
  std::optional<Polynomial> divide(const Polynomial &lhs,
                                   const Polynomial &rhs) const;
  bool isAtLeastZero(const Polynomial &size) const;
  Polynomial substitute(const Polynomial &size) const;
  void learn(mlir::Value condition);
  void replace(mlir::Value number, bool inChecksToo);

  mlir::func::FuncOp function;
  /// The first unknowns. Any other stands for a value that is not understood.
  llvm::SmallVector<Extent> dimensions;
  /// What each of those equals, in terms of earlier ones.
  llvm::SmallVector<Polynomial> solutions;
  unsigned unknowns = 0;
  llvm::DenseMap<Source, Polynomial> known;
  std::map<Polynomial, mlir::OpFoldResult> emitted;
};

} // namespace attn

#endif // ATTN_SIZES_SIZEALGEBRA_H
