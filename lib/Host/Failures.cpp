#include "lib/Host/Failures.h"

#include "lib/Emit/Expr.h"
#include "lib/Host/RuntimeCalls.h"
#include "lib/Runtime/DeviceFailure.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/FunctionCallUtils.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

/// The message as a printf format.
static Value createFormat(Builder &b, RequireOp op) {
  std::string escaped = llvm::join(llvm::split(op.getMessage(), "%"), "%%");
  return createString(b, llvm::join(llvm::split(escaped, "{}"),
                                    op->hasAttr(kRealAttr) ? "%.15g" : "%ld"));
}

/// Replaces `op` by `report`, which runs if it fails.
static void replaceByBranch(RequireOp op,
                            function_ref<void(Builder &)> report) {
  Builder b(op.getLoc(), op);
  auto check = scf::IfOp::create(b, op.getCondition(), /*withElseRegion=*/true);
  b.setInsertionPointToStart(check.elseBlock());
  report(b);
  op.erase();
}

void reportOnHost(Operation *root) {
  root->walk([](RequireOp op) {
    replaceByBranch(op, [&](Builder &b) {
      SmallVector<Value> arguments = {
          getCallState(op->getParentOfType<func::FuncOp>()),
          createFormat(b, op)};
      for (Value value : op.getValues())
        arguments.push_back(toLLVMValue(b, value));
      if (op->hasAttr(kRealAttr) && !op.getValues().empty())
        arguments.back() =
            arith::BitcastOp::create(b, b.getF64Type(), arguments.back());
      Type pointer = b.getType<LLVM::LLVMPointerType>();
      FailureOr<LLVM::LLVMFuncOp> reject = LLVM::lookupOrCreateFn(
          b, op->getParentOfType<ModuleOp>(), "attn_rt_reject",
          {pointer, pointer}, b.getType<LLVM::LLVMVoidType>(),
          /*isVarArg=*/true);
      LLVM::CallOp::create(b, *reject, arguments);
    });
  });
}

/// `word` and `format` are addresses. See runtime::DeviceFailure.
static void writeFailure(Builder &b, RequireOp op, Expr word, Expr format) {
  constexpr unsigned globalMemory = 1;
  auto field = [&](size_t i) -> Value {
    return LLVM::IntToPtrOp::create(
        b, b.getType<LLVM::LLVMPointerType>(globalMemory),
        (word + i * sizeof(int64_t)).value());
  };
  Value one = word.like(1);
  Expr earlier(b,
               LLVM::AtomicRMWOp::create(b, LLVM::AtomicBinOp::add, field(0),
                                         one, LLVM::AtomicOrdering::monotonic));
  ifThen(equal(earlier, 0), {}, [&] {
    Exprs fields = {format, word.like(op->hasAttr(kRealAttr) ? 1 : 0)};
    for (Expr value : wrap(b, op.getValues()))
      fields.push_back(value.toI64());
    for (auto [i, value] : llvm::enumerate(fields))
      LLVM::StoreOp::create(b, value.value(), field(1 + i));
  });
}

static LogicalResult reportFromKernel(scf::ForallOp loop) {
  Builder host(loop.getLoc(), loop);
  auto addressOf = [&](Value pointer) -> Value {
    return LLVM::PtrToIntOp::create(host, host.getI64Type(), pointer);
  };
  Value word;
  WalkResult result = loop.walk([&](RequireOp op) -> WalkResult {
    if (op.getValues().size() > runtime::kMaxFailureValues)
      return op.emitOpError()
             << "can quote at most " << runtime::kMaxFailureValues
             << " values on a GPU";
    if (!word)
      word = addressOf(callRuntime(host, kDeviceFailure,
                                   host.getType<LLVM::LLVMPointerType>(),
                                   loop.getUpperBound(host).front()));
    Value format = addressOf(createFormat(host, op));
    replaceByBranch(
        op, [&](Builder &b) { writeFailure(b, op, {b, word}, {b, format}); });
    return success();
  });
  return failure(result.wasInterrupted());
}

LogicalResult reportFromKernels(ModuleOp module) {
  SmallVector<scf::ForallOp> loops;
  module.walk([&](scf::ForallOp loop) { loops.push_back(loop); });
  return success(llvm::all_of(loops, [](scf::ForallOp loop) {
    return succeeded(reportFromKernel(loop));
  }));
}

} // namespace attn
