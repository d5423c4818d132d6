// The tensors of a model, and the few ways of making one that all operators are
// written in. Each way folds: a small tensor made of constants and sizes is
// evaluated element by element, and no op on tensors is left of it.

#ifndef ATTN_FRONTEND_ONNX_EMITTER_H
#define ATTN_FRONTEND_ONNX_EMITTER_H

#include "dialect/AttnDialect.h"
#include "dialect/MapTensors.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Frontend/Onnx/Formats.h"
#include "lib/Frontend/Onnx/Symbols.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

namespace attn::import {

constexpr int64_t kMaxRank = 16;
/// The most elements of a tensor that is evaluated during the import.
constexpr int64_t kMaxKnownElements = 64;

struct Tensor {
  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  mlir::Type element() const { return mlir::getElementTypeOrSelf(value); }
  bool isFloat() const { return mlir::isa<mlir::FloatType>(element()); }
  bool isBoolean() const { return element().isInteger(1); }
  /// Counts from the end if `axis` is negative.
  const Size &size(int64_t axis) const {
    return shape[axis < 0 ? axis + rank() : axis];
  }
  /// This tensor, whose elements are numbers of a format.
  Tensor holding(const Format &numbers) const;
  /// Its format, if that is not stored as it is held.
  const Format *findPacking() const;

  mlir::Value value;
  Shape shape;
  /// Scalars of the prologue, in row-major order.
  std::optional<llvm::SmallVector<mlir::Value, 4>> known;
  /// Indices that have this need no code for counting from the end.
  bool isNonNegative = false;
  /// Unsigned bytes are held in 16 bits.
  bool isUnsigned = false;
  /// Of the numbers that it holds, unless that is an ordinary one.
  const Format *format = nullptr;
};

using Tensors = llvm::SmallVector<Tensor, 1>;
using Point = llvm::ArrayRef<Expr>;
using Elements = llvm::ArrayRef<Expr>;

/// The loops from `begin` up to `end`.
Loops loopRange(int64_t begin, int64_t end);

/// A tensor, and the loops along its dimensions, as for `mapTensors`.
struct Operand {
  Tensor tensor;
  Loops loops;
};

/// The positions `first`, `first + step`, ... along one dimension.
struct Span {
  Size first;
  Size count;
  int64_t step = 1;
};

class Emitter {
public:
  /// Appends to `body`, which is empty.
  Emitter(mlir::Location loc, mlir::Block &body);

  /// Sets the location of all that is emitted from here on.
  void setLoc(mlir::Location loc);
  /// Returns `results`, and drops all that they do not need.
  void finish(llvm::ArrayRef<Tensor> results);

  mlir::RankedTensorType typeOf(llvm::ArrayRef<Size> shape, mlir::Type element);
  mlir::Value createEmpty(llvm::ArrayRef<Size> shape, mlir::Type element);
  /// `value` as a tensor of `shape`, static wherever that is known by now.
  Tensor withShape(mlir::Value value, llvm::ArrayRef<Size> shape);
  /// `tensor`, with all that has been learnt about its sizes.
  Tensor refresh(Tensor tensor);
  std::string print(llvm::ArrayRef<Size> shape);
  void requireShape(const Tensor &tensor, llvm::ArrayRef<Size> shape,
                    const llvm::Twine &what);

  Tensor constant(mlir::ElementsAttr elements);
  Tensor fromSizes(llvm::ArrayRef<Size> sizes);
  Tensor fromScalars(mlir::Type element, llvm::ArrayRef<Size> shape,
                     llvm::ArrayRef<mlir::Value> scalars);
  /// The numbers in `words`, which has their rank, or is flat. Bodies decode
  /// the words as they read them, so the result itself is seldom computed.
  Tensor unpack(const Tensor &words, const Format &format,
                llvm::ArrayRef<Size> shape);
  /// The reverse, for a tensor that has a packing. Each row has its own words.
  Tensor pack(const Tensor &numbers);
  /// Whether `tensor` is a result of `unpack`.
  bool hasWords(const Tensor &tensor) const { return findPacked(tensor); }

  /// What `make` gave when this block last asked with the same key. The layers
  /// of a model so share what carries a node's name, such as a check.
  Tensors share(llvm::StringRef what, llvm::ArrayRef<mlir::Value> key,
                llvm::function_ref<Tensors()> make);

  /// Each element is `body` of its position and of the operands' elements.
  /// `body` may `read` from `tables`.
  Tensor compute(mlir::Type element, llvm::ArrayRef<Size> shape,
                 llvm::ArrayRef<Operand> operands,
                 llvm::ArrayRef<Tensor> tables,
                 llvm::function_ref<Expr(Point, Elements)> body);
  /// Within a body, an element of a table, at indices of the importer's own.
  /// They may be outside it where the element is not chosen.
  Expr read(const Tensor &table, Point point);
  /// The same at indices of the model's, which fail the call if outside.
  Expr gather(const Tensor &table, Point point);
  /// Within a body, the place among `size` that `index` names. A negative one
  /// counts from the end. Only `gather` checks it, unless `isChecked`.
  Expr locate(Expr index, const Size &size, bool isNonNegative,
              bool isChecked = false);
  /// Within a body, fails the call unless `condition` holds. Each `{}` in
  /// `message` stands for the next of `values`.
  void require(Expr condition, const llvm::Twine &message,
               llvm::ArrayRef<Expr> values);
  /// Within a body, arith.divsi or arith.remsi, which fail the call for 0.
  Expr divideIntegers(Expr lhs, Expr rhs, bool takesRemainder = false);
  /// Within a body, a size.
  Expr index(const Size &size);
  /// Within a body, the builder.
  Builder &scalars() { return isFolding ? prologue : b; }

  /// An elementwise op with NumPy's broadcasting.
  Tensor map(mlir::Type element, llvm::ArrayRef<Tensor> inputs,
             llvm::function_ref<Expr(Elements)> body);
  /// Folds the loops that are not `kept` into `initial`. The last of the body's
  /// elements is the accumulator. `sizes` has one size for each loop.
  Tensor reduce(mlir::Type element, llvm::ArrayRef<Size> sizes,
                llvm::ArrayRef<Operand> operands, llvm::ArrayRef<int64_t> kept,
                Term initial, llvm::function_ref<Expr(Elements)> body);
  Tensor convert(const Tensor &tensor, mlir::Type element);

  // In Broadcasts.cpp.
  Shape broadcast(llvm::ArrayRef<Size> lhs, llvm::ArrayRef<Size> rhs);
  /// Checks that one dimension broadcasts to `size`. Unless it is a static 1,
  /// the result has that size.
  Tensor stretch(const Tensor &tensor, int64_t axis, const Size &size);
  /// The same for all dimensions, lined up with `shape` at the right.
  Tensor within(Tensor tensor, llvm::ArrayRef<Size> shape);
  Tensor expand(const Tensor &tensor, llvm::ArrayRef<Size> shape);
  /// `tensor`, with one arbitrary element along each of `axes` that is empty,
  /// so that `read` has something to return.
  Tensor nonEmpty(const Tensor &tensor, llvm::ArrayRef<int64_t> axes);

  // In Views.cpp.
  Tensor reshape(const Tensor &tensor, llvm::ArrayRef<Size> shape);
  Tensor transpose(const Tensor &tensor, llvm::ArrayRef<int64_t> permutation);
  Tensor slice(const Tensor &tensor, llvm::ArrayRef<Span> spans);
  Tensor slice(const Tensor &tensor, int64_t axis, const Span &span);
  Tensor concat(llvm::ArrayRef<Tensor> tensors, int64_t axis);
  /// `whole / parts`, which must leave no remainder.
  Size divide(const Size &whole, const Size &parts, const llvm::Twine &what);

  /// Emits ops on tensors.
  Builder b;
  Builder prologue;
  Symbols symbols;
  /// Those whose rows of −inf are NaN to ONNX.
  llvm::SmallVector<SoftmaxOp> softmaxes;
  /// Integers for which `convert` has a cheaper way to f32.
  llvm::DenseMap<mlir::Value, Tensor> asFloats;

private:
  struct Stretched {
    mlir::tensor::ExtractSliceOp op;
    Size from, to;
  };

  struct Packed {
    Tensor words;
    const Format *format;
  };

  const Packed *findPacked(const Tensor &tensor) const;
  /// If each of the numbers has a word, `view` of those words, unpacked.
  std::optional<Tensor>
  viewWords(const Tensor &tensor,
            llvm::function_ref<Tensor(const Tensor &)> view);
  Expr decode(const Packed &source, llvm::ArrayRef<Size> shape, Point point);
  void keepTestedNaNs();
  void keepMasksFusable();
  void dropIdleStretches();
  void label(mlir::Value value);
  Expr inlined(mlir::Value scalar);
  Tensor evaluate(mlir::Type element, llvm::ArrayRef<Size> shape,
                  llvm::ArrayRef<Operand> operands,
                  llvm::function_ref<Expr(Point, Elements)> body);

  bool isFolding = false;
  std::vector<Stretched> stretches;
  /// Where the results of `unpack` come from.
  llvm::DenseMap<mlir::Value, Packed> packed;
  std::map<std::pair<std::string, std::vector<const void *>>, Tensors> shared;
  /// What `nonEmpty` gave, and what it was given.
  std::vector<std::pair<mlir::Value, mlir::Value>> lengthened;
};

/// f32 for a narrower float, and else `type`.
mlir::Type widened(mlir::Type type);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_EMITTER_H
