// Helpers for host code that calls the runtime in lib/Runtime.
#ifndef ATTN_HOST_RUNTIMECALLS_H
#define ATTN_HOST_RUNTIMECALLS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"

namespace attn {

/// The runtime's per-call state, as the first argument of `function`. The
/// argument is added on first use, and `attn-wrap-abi` supplies it.
mlir::Value getCallState(mlir::func::FuncOp function);

/// Calls a runtime function with the enclosing function's call state and then
/// `arguments`, of which indices become i64. A null `resultType` means void.
mlir::Value callRuntime(mlir::ImplicitLocOpBuilder &b, llvm::StringRef name,
                        mlir::Type resultType, mlir::ValueRange arguments);

/// Calls a C function with exactly `arguments`, declaring it if need be.
mlir::Value callExternal(mlir::ImplicitLocOpBuilder &b, llvm::StringRef name,
                         mlir::Type resultType, mlir::ValueRange arguments);

/// A pointer to a constant, null-terminated copy of `text`.
mlir::Value createString(mlir::ImplicitLocOpBuilder &b, llvm::StringRef text);

/// A pointer to room for one `type` in the enclosing function's stack frame.
mlir::Value createStackSlot(mlir::ImplicitLocOpBuilder &b, mlir::Type type);

/// A pointer to a copy of `values`, which have one type, in that frame.
mlir::Value createStackArray(mlir::ImplicitLocOpBuilder &b,
                             mlir::ValueRange values);

/// Converts between a value and its form in the LLVM dialect: index and i64,
/// memref and descriptor.
mlir::Value toLLVMValue(mlir::ImplicitLocOpBuilder &b, mlir::Value value);
mlir::Value fromLLVMValue(mlir::ImplicitLocOpBuilder &b, mlir::Value value,
                          mlir::Type type);

/// A view of the memory at `pointer`, with every size and stride given as i64.
mlir::Value createMemRef(mlir::ImplicitLocOpBuilder &b, mlir::MemRefType type,
                         mlir::Value pointer, mlir::ValueRange sizes,
                         mlir::ValueRange strides);

/// The same for the identity layout, with sizes as `memref.alloc` takes them.
mlir::Value createDenseMemRef(mlir::ImplicitLocOpBuilder &b,
                              mlir::MemRefType type, mlir::Value pointer,
                              mlir::ValueRange dynamicSizes);

} // namespace attn

#endif // ATTN_HOST_RUNTIMECALLS_H
