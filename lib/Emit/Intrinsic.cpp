#include "lib/Emit/Intrinsic.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn {

Expr callIntrinsic(const Twine &name, Type result, ArrayRef<Expr> operands) {
  Builder &b = operands.front().builder();
  auto call = LLVM::CallIntrinsicOp::create(b, result, b.getStringAttr(name),
                                            unwrap(operands));
  return {b, call.getResult(0)};
}

} // namespace attn
