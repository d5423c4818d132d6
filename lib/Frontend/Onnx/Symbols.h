// Connects the polynomials of Size.h with IR. A function begins with a prologue
// of scalar code, which computes every size from those of the inputs and checks
// all that the model assumes about them.

#ifndef ATTN_FRONTEND_ONNX_SYMBOLS_H
#define ATTN_FRONTEND_ONNX_SYMBOLS_H

#include "lib/Sizes/SizeAlgebra.h"

namespace attn::import {

using Shape = Sizes;

class Symbols {
public:
  /// `prologue` inserts before the function's first op on tensors.
  explicit Symbols(Builder &prologue) : b(prologue) {}

  /// A new symbol for the size of an input.
  Size declare(Expr size, std::string name);

  /// The polynomial of an integer in the prologue. An op that is neither
  /// polynomial nor decided by signs, such as `min(tokens, 512)`, is a symbol.
  Size sizeOf(mlir::Value scalar);
  /// The one `index` in the prologue that holds `size`.
  Expr valueOf(const Size &size);
  /// `size` without the symbols that `requireEqual` has solved for.
  Size resolve(const Size &size);
  bool isNonNegative(const Size &size) { return required.isNonNegative(size); }
  std::string print(const Size &size);

  /// Checks `condition` now if it is known, and else when the kernel is called.
  /// Each `{}` in `message` stands for the next of `sizes`.
  void require(Expr condition, const llvm::Twine &message,
               llvm::ArrayRef<Size> sizes);
  /// Also takes the two as one from here on, and returns it.
  Size requireEqual(const Size &lhs, const Size &rhs, const llvm::Twine &what);

  /// `size`, required not to have wrapped around in 32 bits on its way.
  Size requireUnwrapped(const Size &size);

  /// Notes that two sizes are usually equal, as they are if they have one name
  /// or are broadcast together. Nothing follows until `requireSupposed`.
  void suppose(const Size &lhs, const Size &rhs);
  /// For a reshape, whose target an exporter may spell with any size that it
  /// supposes equal. If that explains the target, requires it of the sizes
  /// which only one side mentions.
  void requireSupposed(llvm::ArrayRef<Size> from, llvm::ArrayRef<Size> to);

  /// The size that two broadcast to.
  Size broadcast(const Size &lhs, const Size &rhs);
  /// Requires `own` to be `size` or 1.
  void requireStretches(const Size &own, const Size &size);

  /// Makes ops that were written before an equality was known use it too.
  void unifyUses();

  /// Where this holds, no requirement fails the call.
  std::optional<Expr> excuse;

private:
  struct Symbol {
    Expr value;
    /// Empty unless it is the size of an input.
    std::string name;
    /// At least its magnitude.
    double limit;
    /// For arithmetic in 32 bits, what more bits would give.
    std::optional<Size> unwrapped;
  };

  Size add(Symbol symbol, SizeAlgebra::Kind kind);
  double limitOf(const Size &size);
  bool mayBeOne(const Size &size);
  bool stretches(const Size &own, const Size &size);
  void requireOfPair(Expr condition, const llvm::Twine &demand, const Size &lhs,
                     const Size &rhs);
  Size symbolFor(mlir::Value scalar, llvm::ArrayRef<Size> operands);

  Builder &b;
  std::vector<Symbol> symbols;
  /// The equations that a call checks, and those with all that is supposed.
  SizeAlgebra required, supposed;
  llvm::DenseMap<mlir::Value, Size> sizes;
  std::map<Size, Expr> values;
  /// The symbols of ops, by name, attributes and operands.
  std::map<std::tuple<const void *, const void *, std::vector<Size>>, Size> ops;
  /// Pairs of which the first is known to be the second, or 1.
  std::vector<std::pair<Size, Size>> stretchable;
};

/// Keeps a name from reading as a place for a value in a run-time message.
std::string withoutPlaceholders(llvm::StringRef name);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_SYMBOLS_H
