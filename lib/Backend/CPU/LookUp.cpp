#include "lib/Backend/CPU/LookUp.h"

#include "dialect/Marks.h"
#include "lib/Emit/Intrinsic.h"

using namespace mlir;

namespace attn::cpu {

static Expr permute(Expr table, Expr indices) {
  StringRef name = cast<VectorType>(table.type()).getNumElements() == 16
                       ? "llvm.x86.avx512.permvar.sf.512"
                       : "llvm.x86.avx2.permps";
  return callIntrinsic(name, table.type(), {table, indices});
}

LookUp chooseLookUp(Operation *op, const Simd &simd) {
  // Other pipelines refuse LLVM's intrinsics.
  bool isOurs = op->getParentOfType<ModuleOp>()->hasAttr(kStandaloneAttr);
  return isOurs && simd.hasPermute ? permute : nullptr;
}

} // namespace attn::cpu
