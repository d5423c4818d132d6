// Leaves only host code: the kernels become a string, and each launch a call of
// the runtime.

#include "attn/Passes.h"
#include "lib/Backend/NVGPU/Ptx.h"
#include "lib/Emit/Expr.h"
#include "lib/Host/RuntimeCalls.h"
#include "lib/Target/CudaToolkit.h"
#include "mlir/Conversion/LLVMCommon/MemRefBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_EMBEDPTXPASS
#include "attn/Passes.h.inc"

namespace {

// What lib/Runtime/Cuda.cpp knows of the kernels.
constexpr StringLiteral chipName = "attn_rt_chip";

/// A pointer to each of the kernel's parameters, as the driver takes them.
SmallVector<Value> pointToParameters(Builder &b, ValueRange operands) {
  SmallVector<Value> pointers;
  for (Value operand : operands) {
    // A tensor map is passed by value, and is in memory already.
    if (isa<LLVM::LLVMPointerType>(operand.getType())) {
      pointers.push_back(operand);
      continue;
    }
    Value lowered = toLLVMValue(b, operand);
    SmallVector<Value> fields;
    if (auto type = dyn_cast<MemRefType>(operand.getType()))
      MemRefDescriptor::unpack(b, b.getLoc(), lowered, type, fields);
    else if (lowered.getType().isInteger(1))
      fields.push_back(Expr(b, lowered).to(b.getI8Type()));
    else
      fields.push_back(lowered);
    for (Value field : fields)
      pointers.push_back(createStackArray(b, field));
  }
  return pointers;
}

void lowerLaunch(gpu::LaunchFuncOp launch) {
  Builder b(launch.getLoc(), launch);
  Value parameters =
      createStackArray(b, pointToParameters(b, launch.getKernelOperands()));
  Value name = createString(b, launch.getKernelName());
  callRuntime(b, "attn_rt_launch", {},
              {name, launch.getGridSizeX(), launch.getBlockSizeX(),
               launch.getDynamicSharedMemorySize(), parameters});
  launch.erase();
}

void defineText(Builder &b, StringRef name, StringRef text) {
  LLVM::GlobalOp::create(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), text.size() + 1),
      /*isConstant=*/true, LLVM::Linkage::External, name,
      b.getStringAttr(text.str() + '\0'));
}

struct EmbedPtx : impl::EmbedPtxPassBase<EmbedPtx> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Target> target = Target::of(module);
    if (failed(target))
      return signalPassFailure();
    auto all = llvm::to_vector(module.getOps<gpu::GPUModuleOp>());
    if (!target->gpu || all.size() != 1) {
      emitError(module.getLoc(), "expected the result of attn-lower-nvgpu");
      return signalPassFailure();
    }
    gpu::GPUModuleOp kernels = all.front();
    FailureOr<std::string> ptx = nvgpu::compileToPtx(kernels, *target->gpu);
    if (failed(ptx))
      return signalPassFailure();

    Builder b(module.getLoc(), kernels);
    defineText(b, kPtxName, *ptx);
    defineText(b, chipName, target->gpu->name);
    kernels.erase();
    module->removeAttr(gpu::GPUDialect::getContainerModuleAttrName());
    module.walk(lowerLaunch);
  }
};

} // namespace

} // namespace attn
