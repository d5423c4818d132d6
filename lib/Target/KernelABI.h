// How a graph function's arguments and results appear to a C caller.
#ifndef ATTN_TARGET_KERNELABI_H
#define ATTN_TARGET_KERNELABI_H

#include "attn/Runtime.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <optional>
#include <string>

namespace attn {

/// Names an argument or a result.
constexpr llvm::StringLiteral kNameAttr = "attn.name";

/// Marks an argument or a result of i8 that callers see as unsigned bytes.
constexpr llvm::StringLiteral kUnsignedAttr = "attn.unsigned";
/// On an argument or a result of i8, names the format of its quantised numbers.
constexpr llvm::StringLiteral kFormatAttr = "attn.format";

/// On a function that asks for its gradient: a dictionary, which may list the
/// names of `wrt` and `of`.
constexpr llvm::StringLiteral kGradientAttr = "attn.gradient";
/// On a function that attn-differentiate has made: `forward` or `backward`.
constexpr llvm::StringLiteral kPassAttr = "attn.pass";
/// Marks a result of a forward function that its backward function takes.
constexpr llvm::StringLiteral kSavedAttr = "attn.saved";

/// After bufferization, marks an argument that was a result.
constexpr llvm::StringLiteral kOutputAttr = "bufferize.result";

/// After bufferization, gives an output the number of the input that it may be:
/// a cache that is updated in place.
constexpr llvm::StringLiteral kUpdatesAttr = "attn.updates";

/// After bufferization, refers to the function that checks a kernel's inputs
/// and returns the dynamic sizes of its outputs.
constexpr llvm::StringLiteral kShapesAttr = "attn.shapes";

/// Follows a kernel's name in that of its shape function.
constexpr llvm::StringLiteral kShapesSuffix = "_shapes";
/// The same for the entry point that asks a GPU how its checks ended.
constexpr llvm::StringLiteral kStatusSuffix = "_status";

/// The dtype of a scalar type or of a shaped type's elements, if it has one.
std::optional<attn_dtype> getDtype(mlir::Type type);
/// That of an argument or a result, given its attributes, which may be null.
attn_dtype getDtype(mlir::Type type, mlir::DictionaryAttr attributes);
/// Whether its format says what its bytes mean, whatever sign the caller gives
/// them.
bool takesEitherSign(mlir::DictionaryAttr attributes);

/// The name of an argument or result of a function on tensors: its `attn.name`,
/// or else `arg0`, `arg1`, ... and `out0`, `out1`, ...
std::string getInputName(mlir::func::FuncOp function, unsigned index);
std::string getOutputName(mlir::func::FuncOp function, unsigned index);

} // namespace attn

#endif // ATTN_TARGET_KERNELABI_H
