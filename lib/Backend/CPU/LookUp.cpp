#include "lib/Backend/CPU/LookUp.h"

#include "dialect/Marks.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn::cpu {

static Expr permute(Expr table, Expr indices) {
  Builder &b = table.builder();
  StringRef name = cast<VectorType>(table.type()).getNumElements() == 16
                       ? "llvm.x86.avx512.permvar.sf.512"
                       : "llvm.x86.avx2.permps";
  auto call = LLVM::CallIntrinsicOp::create(
      b, table.type(), b.getStringAttr(name), unwrap({table, indices}));
  return {b, call->getResult(0)};
}

LookUp chooseLookUp(Operation *op, const Simd &simd) {
  // Other pipelines refuse LLVM's intrinsics.
  bool isOurs = op->getParentOfType<ModuleOp>()->hasAttr(kStandaloneAttr);
  return isOurs && simd.hasPermute ? permute : nullptr;
}

} // namespace attn::cpu
