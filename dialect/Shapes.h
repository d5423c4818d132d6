// The words in which an op states its ShapeRule, and what follows from one.

#ifndef ATTN_DIALECT_SHAPES_H
#define ATTN_DIALECT_SHAPES_H

#include "dialect/Axes.h"
#include "dialect/SizeChecks.h"

namespace attn {

/// 0 for a scalar.
inline int64_t rankOf(mlir::Value value) {
  auto shaped = llvm::dyn_cast<mlir::ShapedType>(value.getType());
  return shaped ? shaped.getRank() : 0;
}

/// A size of a result: a number, or a product of extents over a number, less
/// another.
class SizeFormula {
public:
  explicit SizeFormula(int64_t number) : known(number) {}
  SizeFormula(Extent extent) : factors({extent}), known(extent.staticSize()) {}
  static SizeFormula product(Extent lhs, Extent rhs);
  static SizeFormula quotient(Extent extent, int64_t divisor);
  static SizeFormula difference(Extent extent, int64_t subtrahend);

  /// Dynamic unless the types decide it.
  int64_t staticSize() const { return known; }
  /// The extent, if the formula is no more than that.
  std::optional<Extent> asExtent() const;
  Expr emit(Builder &b) const;

private:
  friend class ShapeFacts;

  llvm::SmallVector<Extent, 2> factors;
  int64_t divisor = 1, subtrahend = 0;
  int64_t known;
};

using SizeFormulas = llvm::SmallVector<SizeFormula, 4>;

/// The sizes of `tensor`, but for its last `dropped`.
SizeFormulas formulasOf(mlir::Value tensor, int64_t dropped = 0);
llvm::SmallVector<int64_t> getStaticShape(llvm::ArrayRef<SizeFormula> sizes);

/// Takes down a rule. Each constraint says whether the types allow it to hold
/// and, if there are `checks`, emits the check of it.
class ShapeFacts {
public:
  explicit ShapeFacts(SizeChecks *checks = nullptr) : checks(checks) {}

  bool equal(Extent lhs, Extent rhs);
  bool allEqual(llvm::ArrayRef<Extent> lhs, llvm::ArrayRef<Extent> rhs);
  /// The same for a formula. It becomes static if `other` is.
  bool unify(SizeFormula &size, Extent other);
  /// The first `count` sizes of the two are equal.
  bool equalLeading(mlir::Value lhs, mlir::Value rhs, int64_t count);
  bool divides(Extent part, Extent whole);
  /// `noun` names the parts, as in "which 8 heads do not divide".
  bool splits(Extent whole, int64_t parts, llvm::StringRef noun);
  /// `why` ends the message, as in "but 8 channels are rotated".
  bool atLeast(Extent extent, int64_t number, llvm::StringRef why);
  bool exactly(Extent extent, int64_t number, llvm::StringRef why);
  /// `from` broadcasts to `to` without its last `skipped` dimensions.
  bool broadcasts(mlir::Value from, mlir::Value to, int64_t skipped = 0);
  /// The first `count` dimensions of `from` broadcast to the batch of
  /// `matrices`, lined up at the left.
  bool leads(mlir::Value from, int64_t count, mlir::Value matrices);

  /// States the sizes of the next result. An op in destination style need not.
  mlir::LogicalResult give(SizeFormulas sizes) {
    results.push_back(std::move(sizes));
    return mlir::success();
  }

  /// Null except in attn-check-shapes. For what no type can decide.
  SizeChecks *checks;
  llvm::SmallVector<SizeFormulas, 1> results;
};

/// The sizes that its op's ShapeRule states for `tensor`, if any.
std::optional<SizeFormulas> findFormulas(mlir::Value tensor);

/// Emits the checks of `op`'s rule, and of the static sizes that it declares.
void checkShapeRule(ShapeRule op, SizeChecks &checks);

/// Creates an op of one result, whose shape comes from the op's rule.
/// `arguments` are those that follow the result's type in a builder.
template <typename Op, typename... Arguments>
Op createInferred(Builder &b, mlir::Type elementType,
                  Arguments &&...arguments) {
  auto type = mlir::RankedTensorType::get({}, elementType);
  auto op = Op::create(b, type, std::forward<Arguments>(arguments)...);
  if (std::optional<SizeFormulas> sizes = findFormulas(op.getResult()))
    op.getResult().setType(type.clone(getStaticShape(*sizes)));
  return op;
}

} // namespace attn

#endif // ATTN_DIALECT_SHAPES_H
