// Turns each scf.forall into a task function and a call that queues it for the
// runtime's threads. Loops that differ only in what they capture, as those of a
// model's layers do, share one function.
#include "attn/Passes.h"
#include "lib/Host/Failures.h"
#include "lib/Host/QueueLoops.h"
#include "lib/Host/RuntimeCalls.h"
#include "lib/Memory/ByteSize.h"
#include "lib/Runtime/Call.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

namespace attn {
#define GEN_PASS_DEF_OUTLINETASKSPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;
using namespace attn;

namespace {

/// Where the buffers of a task lie in its worker's scratch memory.
struct ScratchLayout {
  SmallVector<memref::AllocOp> buffers;
  SmallVector<Value> offsets;
  Value bytes;
};

/// Compares task functions by their bodies.
struct SameTask : DenseMapInfo<Operation *> {
  static unsigned getHashValue(const Operation *task) {
    llvm::hash_code hash(0);
    const_cast<Operation *>(task)->walk(
        [&](Operation *op) { hash = llvm::hash_combine(hash, op->getName()); });
    return hash;
  }
  static bool isEqual(const Operation *lhs, const Operation *rhs) {
    for (const Operation *key : {getEmptyKey(), getTombstoneKey()})
      if (lhs == key || rhs == key)
        return lhs == rhs;
    return OperationEquivalence::isRegionEquivalentTo(
        &const_cast<Operation *>(lhs)->getRegion(0),
        &const_cast<Operation *>(rhs)->getRegion(0),
        OperationEquivalence::IgnoreLocations);
  }
};

/// The thunk of each task function so far.
using Thunks = DenseMap<Operation *, LLVM::LLVMFuncOp, SameTask>;

} // namespace

/// Moves the computation of `value` in front of `loop`. Fails if the value
/// depends on the task.
static LogicalResult hoist(Value value, scf::ForallOp loop) {
  if (loop.isDefinedOutsideOfLoop(value))
    return success();
  Operation *op = value.getDefiningOp();
  if (!op || !isMemoryEffectFree(op) || op->getNumRegions() != 0)
    return failure();
  for (Value operand : op->getOperands())
    if (failed(hoist(operand, loop)))
      return failure();
  op->moveBefore(loop);
  return success();
}

static FailureOr<ScratchLayout> layOutScratch(ImplicitLocOpBuilder &b,
                                              scf::ForallOp loop) {
  auto constant = [&](uint64_t value) -> Value {
    return arith::ConstantIntOp::create(b, static_cast<int64_t>(value), 64);
  };
  ScratchLayout layout;
  loop.walk([&](memref::AllocOp alloc) { layout.buffers.push_back(alloc); });
  layout.bytes = constant(0);
  for (memref::AllocOp alloc : layout.buffers) {
    for (Value size : alloc.getDynamicSizes())
      if (failed(hoist(size, loop)))
        return alloc.emitError(
            "the size of scratch memory depends on the task");
    if (!alloc.getType().getLayout().isIdentity())
      return alloc.emitError("scratch memory must have the identity layout");
    layout.offsets.push_back(layout.bytes);
    Value end = b.createOrFold<arith::AddIOp>(
        layout.bytes,
        createByteSize(b, alloc.getType(), alloc.getDynamicSizes()));
    end = b.createOrFold<arith::AddIOp>(end, constant(runtime::kAlignment - 1));
    layout.bytes = b.createOrFold<arith::AndIOp>(
        end, constant(~(runtime::kAlignment - 1)));
  }
  return layout;
}

/// Adds a pointer argument for `alloc`, which tells LLVM that nothing else
/// aliases the buffer.
static void passAsArgument(func::FuncOp task, memref::AllocOp alloc) {
  ImplicitLocOpBuilder b(alloc.getLoc(), alloc);
  DictionaryAttr attributes = b.getDictionaryAttr(
      {b.getNamedAttr(LLVM::LLVMDialect::getNoAliasAttrName(), b.getUnitAttr()),
       b.getNamedAttr(LLVM::LLVMDialect::getAlignAttrName(),
                      b.getI64IntegerAttr(runtime::kAlignment))});
  (void)task.insertArgument(task.getNumArguments(),
                            b.getType<LLVM::LLVMPointerType>(), attributes,
                            alloc.getLoc());
  alloc.replaceAllUsesWith(createDenseMemRef(
      b, alloc.getType(), task.getArguments().back(), alloc.getDynamicSizes()));
  alloc.erase();
}

/// Makes `body` a function of the task index, the captures and the buffers.
static func::FuncOp createTask(ImplicitLocOpBuilder &b, StringRef name,
                               Region &body, const ScratchLayout &scratch) {
  auto task = func::FuncOp::create(
      b, name, b.getFunctionType(body.getArgumentTypes(), {}));
  task.setPrivate();
  task.getBody().takeBody(body);
  task.front().getTerminator()->erase();
  OpBuilder atEnd = OpBuilder::atBlockEnd(&task.front());
  func::ReturnOp::create(atEnd, b.getLoc());
  for (memref::AllocOp alloc : scratch.buffers)
    passAsArgument(task, alloc);
  return task;
}

/// Creates the function that the runtime calls, which unpacks a closure of the
/// captures and then the scratch offsets.
static LLVM::LLVMFuncOp createThunk(ImplicitLocOpBuilder &b, func::FuncOp task,
                                    LLVM::LLVMStructType closureType,
                                    size_t captureCount) {
  OpBuilder::InsertionGuard guard(b);
  Type pointer = b.getType<LLVM::LLVMPointerType>();
  auto thunk = LLVM::LLVMFuncOp::create(
      b, (task.getName() + ".thunk").str(),
      LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(),
                                  {pointer, b.getI64Type(), pointer}),
      LLVM::Linkage::Internal);
  b.setInsertionPointToStart(thunk.addEntryBlock(b));
  Value closure = LLVM::LoadOp::create(b, closureType, thunk.getArgument(0));
  SmallVector<Value> arguments = {
      fromLLVMValue(b, thunk.getArgument(1), b.getIndexType())};
  for (auto [index, type] :
       llvm::enumerate(task.getArgumentTypes().drop_front())) {
    Value field =
        LLVM::ExtractValueOp::create(b, closure, static_cast<int64_t>(index));
    arguments.push_back(index < captureCount
                            ? fromLLVMValue(b, field, type)
                            : LLVM::GEPOp::create(b, pointer, b.getI8Type(),
                                                  thunk.getArgument(2), field));
  }
  func::CallOp::create(b, task, arguments);
  LLVM::ReturnOp::create(b, ValueRange());
  return thunk;
}

static Value createStruct(ImplicitLocOpBuilder &b, ValueRange values) {
  SmallVector<Value> fields = llvm::map_to_vector(
      values, [&](Value value) { return toLLVMValue(b, value); });
  Value result = LLVM::PoisonOp::create(
      b, LLVM::LLVMStructType::getLiteral(
             b.getContext(), llvm::to_vector(ValueRange(fields).getTypes())));
  for (auto [index, field] : llvm::enumerate(fields))
    result = LLVM::InsertValueOp::create(b, result, field,
                                         static_cast<int64_t>(index));
  return result;
}

/// Whether the task should repeat `op`, and so keep what it says to LLVM. A
/// weight's address is not repeated, since it would tell two layers apart.
static bool isWorthRepeating(Operation *op) {
  return op->hasTrait<OpTrait::ConstantLike>() ||
         isa<memref::DimOp, memref::CastOp>(op);
}

/// Turns the values that `body` uses from outside into its further arguments,
/// and returns them.
static SmallVector<Value> isolate(Region &body) {
  // A constant has uses in every loop, so it is the body that is searched.
  auto replaceUses = [&](const IRMapping &inside) {
    body.walk([&](Operation *op) {
      for (OpOperand &use : op->getOpOperands())
        if (Value own = inside.lookupOrNull(use.get()))
          use.set(own);
    });
  };
  SetVector<Value> captures;
  for (bool changed = true; changed;) {
    captures.clear();
    getUsedValuesDefinedAbove(body, body, captures);
    IRMapping inside;
    SmallVector<Operation *> copies;
    for (Value value : captures)
      if (Operation *op = value.getDefiningOp(); op && isWorthRepeating(op))
        inside.map(value, copies.emplace_back(op->clone())->getResult(0));
    replaceUses(inside);
    for (Operation *copy : copies)
      body.front().push_front(copy);
    changed = !copies.empty();
  }
  IRMapping arguments;
  for (Value value : captures)
    arguments.map(value, body.addArgument(value.getType(), value.getLoc()));
  replaceUses(arguments);
  return captures.takeVector();
}

static LogicalResult outline(scf::ForallOp loop, StringRef name, Value queue,
                             Thunks &thunks) {
  if (loop.getRank() != 1 || !loop.isNormalized() || loop.getNumResults() != 0)
    return loop.emitError("expected one dimension, from 0 in steps of 1, and "
                          "no results");
  SetVector<Value> used;
  getUsedValuesDefinedAbove(loop.getRegion(), used);
  if (llvm::any_of(ValueRange(used.getArrayRef()).getTypes(),
                   llvm::IsaPred<TensorType>))
    return loop.emitError("only loops on buffers can be outlined");
  ImplicitLocOpBuilder b(loop.getLoc(), loop);
  FailureOr<ScratchLayout> scratch = layOutScratch(b, loop);
  if (failed(scratch))
    return failure();

  reportOnHost(loop);
  SmallVector<Value> fields = isolate(loop.getRegion());
  size_t captureCount = fields.size();
  llvm::append_range(fields, scratch->offsets);
  Value closure = createStruct(b, fields);
  Value slot = createStackSlot(b, closure.getType());
  LLVM::StoreOp::create(b, closure, slot);

  ImplicitLocOpBuilder top(loop.getLoc(),
                           loop->getParentOfType<func::FuncOp>());
  func::FuncOp task = createTask(top, name, loop.getRegion(), *scratch);
  LLVM::LLVMFuncOp &thunk = thunks[task];
  if (thunk)
    task.erase();
  else
    thunk = createThunk(
        top, task, cast<LLVM::LLVMStructType>(closure.getType()), captureCount);

  callRuntime(b, "attn_rt_queue_loop", nullptr,
              {queue, loop.getUpperBound(b).front(),
               LLVM::AddressOfOp::create(b, thunk), slot, scratch->bytes});
  loop.erase();
  return success();
}

namespace {

struct OutlineTasksPass : attn::impl::OutlineTasksPassBase<OutlineTasksPass> {
  void runOnOperation() override {
    Thunks thunks;
    for (auto host : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      SmallVector<scf::ForallOp> loops;
      host.walk<WalkOrder::PreOrder>([&](scf::ForallOp loop) {
        loops.push_back(loop);
        return WalkResult::skip();
      });
      if (loops.empty())
        continue;
      Value queue = createLoopQueue(host);
      for (auto [index, loop] : llvm::enumerate(loops))
        if (failed(outline(loop,
                           (host.getName() + ".task" + Twine(index)).str(),
                           queue, thunks)))
          return signalPassFailure();
    }
  }
};

} // namespace
