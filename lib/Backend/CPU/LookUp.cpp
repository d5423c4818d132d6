#include "lib/Backend/CPU/LookUp.h"

#include "dialect/Marks.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn::cpu {

static Expr permuteWithAvx512(Expr table, Expr indices) {
  Builder &b = table.builder();
  auto call = LLVM::CallIntrinsicOp::create(
      b, table.type(), b.getStringAttr("llvm.x86.avx512.permvar.sf.512"),
      unwrap({table, indices}));
  return {b, call->getResult(0)};
}

LookUp chooseLookUp(Operation *op, const Simd &simd) {
  // Other pipelines refuse LLVM's intrinsics.
  bool isOurs = op->getParentOfType<ModuleOp>()->hasAttr(kStandaloneAttr);
  return isOurs && simd.lanes == 16 ? permuteWithAvx512 : nullptr;
}

} // namespace attn::cpu
