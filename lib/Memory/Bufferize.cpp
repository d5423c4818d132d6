// Moves a graph from tensors to the caller's buffers.
//
// Arguments become read-only strided memrefs and results become out-parameters
// while the body is still on tensors. Upstream's empty-tensor elimination then
// makes the op that produces a result write straight into the caller's buffer.
#include "attn/Passes.h"
#include "dialect/Pointwise.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Emit/Strided.h"
#include "lib/Memory/Branches.h"
#include "lib/Memory/Caches.h"
#include "lib/Memory/CarriedTensors.h"
#include "lib/Sizes/BranchSizes.h"
#include "lib/Target/KernelABI.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Bufferization/Transforms/Transforms.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Dialect/Tensor/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/Utils/Utils.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace attn {
#define GEN_PASS_DEF_BUFFERIZEPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;
using namespace attn;

/// The caller chooses every stride, the innermost too.
static MemRefType getCallerBufferType(RankedTensorType type) {
  if (type.getRank() == 0)
    return MemRefType::get({}, type.getElementType());
  SmallVector<int64_t> strides(type.getRank(), ShapedType::kDynamic);
  return MemRefType::get(
      type.getShape(), type.getElementType(),
      StridedLayoutAttr::get(type.getContext(), /*offset=*/0, strides));
}

static void readInputsFromBuffers(func::FuncOp function) {
  auto b = OpBuilder::atBlockBegin(&function.front());
  for (BlockArgument argument : function.getArguments()) {
    unsigned index = argument.getArgNumber();
    function.setArgAttr(index, kNameAttr,
                        b.getStringAttr(getInputName(function, index)));
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    if (!type)
      continue;
    argument.setType(getCallerBufferType(type));
    auto tensor = bufferization::ToTensorOp::create(b, argument.getLoc(), type,
                                                    argument, /*restrict=*/true,
                                                    /*writable=*/false);
    argument.replaceAllUsesExcept(tensor, tensor);
  }
  function.setType(b.getFunctionType(function.front().getArgumentTypes(),
                                     function.getResultTypes()));
}

static TypedValue<RankedTensorType> asTensor(ImplicitLocOpBuilder &b,
                                             Value value) {
  if (!isa<TensorType>(value.getType())) {
    Value empty =
        tensor::EmptyOp::create(b, ArrayRef<int64_t>(), value.getType());
    value = linalg::FillOp::create(b, value, empty).getResult(0);
  }
  return cast<TypedValue<RankedTensorType>>(value);
}

/// A result that joins dimensions, as of heads, is written through a view that
/// splits them, so that its producer can still write in place.
static void materialize(ImplicitLocOpBuilder &b, Value result, Value buffer) {
  auto join = result.getDefiningOp<tensor::CollapseShapeOp>();
  if (join && join.getType().getRank() > 0) {
    result = join.getSrc();
    buffer = memref::ExpandShapeOp::create(
        b, join.getSrcType().getShape(), buffer, join.getReassociationIndices(),
        tensor::getMixedSizes(b, b.getLoc(), result));
  }
  bufferization::MaterializeInDestinationOp::create(
      b, TypeRange(), result, buffer, /*restrict=*/true, /*writable=*/true);
}

/// Makes `function` store its results in new arguments, and return their
/// dynamic sizes instead.
static void writeResultsToBuffers(func::FuncOp function) {
  Operation *terminator = function.front().getTerminator();
  ImplicitLocOpBuilder b(terminator->getLoc(), terminator);
  SmallVector<Value> sizes;
  for (auto [index, value] : llvm::enumerate(terminator->getOperands())) {
    b.setLoc(value.getLoc());
    TypedValue<RankedTensorType> result = asTensor(b, value);
    (void)function.insertArgument(
        function.getNumArguments(), getCallerBufferType(result.getType()),
        b.getDictionaryAttr(
            {b.getNamedAttr(kNameAttr,
                            b.getStringAttr(getOutputName(function, index))),
             b.getNamedAttr(kOutputAttr, b.getUnitAttr())}),
        b.getLoc());
    for (StringRef key : {kUnsignedAttr, kFormatAttr})
      if (Attribute value = function.getResultAttr(index, key))
        function.setArgAttr(function.getNumArguments() - 1, key, value);
    materialize(b, result, function.getArguments().back());
    llvm::append_range(sizes,
                       tensor::createDynamicDimValues(b, b.getLoc(), result));
  }
  terminator->setOperands(sizes);
  function.removeResAttrsAttr();
  function.setType(b.getFunctionType(function.getArgumentTypes(),
                                     terminator->getOperandTypes()));
}

static LogicalResult decomposeSoftmax(linalg::SoftmaxOp op,
                                      PatternRewriter &rewriter) {
  FailureOr<SmallVector<Value>> results = op.decomposeOperation(rewriter);
  if (succeeded(results))
    rewriter.replaceOp(op, *results);
  return results;
}

/// A constant with one value needs no memory of its own.
static LogicalResult fillSplat(arith::ConstantOp op,
                               PatternRewriter &rewriter) {
  auto splat = dyn_cast<SplatElementsAttr>(op.getValue());
  if (!splat)
    return failure();
  Value value = arith::ConstantOp::create(rewriter, op.getLoc(),
                                          splat.getSplatValue<TypedAttr>());
  Value empty = tensor::EmptyOp::create(
      rewriter, op.getLoc(), splat.getType().getShape(), value.getType());
  rewriter.replaceOpWithNewOp<linalg::FillOp>(op, value, empty);
  return success();
}

/// Expresses every size in terms of the arguments' sizes, and decomposes the
/// ops that have no bufferization of their own.
static FrozenRewritePatternSet getPreparationPatterns(MLIRContext *context) {
  RewritePatternSet patterns(context);
  memref::populateResolveRankedShapedTypeResultDimsPatterns(patterns);
  memref::populateResolveShapedTypeResultDimsPatterns(patterns);
  tensor::DimOp::getCanonicalizationPatterns(patterns, context);
  tensor::EmptyOp::getCanonicalizationPatterns(patterns, context);
  bufferization::ToTensorOp::getCanonicalizationPatterns(patterns, context);
  scf::populateSCFForLoopCanonicalizationPatterns(patterns);
  tensor::populateDecomposeTensorConcatPatterns(patterns);
  addCarriedSizePatterns(patterns);
  patterns.add(resolveSizeOfBranch);
  patterns.add(decomposeSoftmax);
  patterns.add(fillSplat);
  return patterns;
}

/// Whether `op` works on sizes and scalars alone, given that its operands do.
static bool isShapeComputation(Operation *op) {
  if (isa<RequireOp>(op))
    return true;
  return isMemoryEffectFree(op) && op->getNumRegions() == 0 &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>);
}

/// Moves the checks of the inputs and the returned sizes out of `function`, to
/// one that can run before the outputs exist.
static LogicalResult splitOffShapes(func::FuncOp function,
                                    unsigned inputCount) {
  ImplicitLocOpBuilder b(function.getLoc(), function);
  auto shapes = func::FuncOp::create(
      b, (function.getName() + ".shapes").str(),
      b.getFunctionType(function.getArgumentTypes().take_front(inputCount),
                        function.getResultTypes()));
  shapes.setPrivate();
  b.setInsertionPointToStart(shapes.addEntryBlock());

  IRMapping values;
  values.map(function.getArguments(), shapes.getArguments());
  auto isKnown = [&](Value value) { return values.contains(value); };
  for (Operation &op :
       llvm::make_early_inc_range(function.front().without_terminator())) {
    if (!isShapeComputation(&op) || !llvm::all_of(op.getOperands(), isKnown))
      continue;
    b.clone(op, values);
    if (isa<RequireOp>(op))
      op.erase();
  }

  Operation *terminator = function.front().getTerminator();
  for (Value size : terminator->getOperands())
    if (!isKnown(size))
      return emitError(size.getLoc(), "the size of a result must follow from "
                                      "the inputs' sizes and scalars");
  b.clone(*terminator, values);
  terminator->setOperands({});
  function.setType(b.getFunctionType(function.getArgumentTypes(), {}));
  function->setAttr(kShapesAttr, SymbolRefAttr::get(shapes));
  return success();
}

/// Where strides are dynamic, upstream takes a subview to drop its first units,
/// even if its sizes say otherwise, as from 1x3x1x5 to 1x3x5.
static void disambiguate(memref::SubViewOp op) {
  ArrayRef<int64_t> shape = op.getType().getShape();
  auto dropped = computeRankReductionMask(op.getStaticSizes(), shape);
  if (!dropped || llvm::all_of(op.getDroppedDims().set_bits(), [&](unsigned i) {
        return dropped->contains(i);
      }))
    return;
  attn::Builder b(op.getLoc(), op);
  Strided whole(
      b, memref::SubViewOp::create(b, op.getSource(), op.getMixedOffsets(),
                                   op.getMixedSizes(), op.getMixedStrides()));
  SmallVector<OpFoldResult> sizes, strides;
  for (auto [i, size] : llvm::enumerate(op.getMixedSizes()))
    if (!dropped->contains(i)) {
      sizes.push_back(size);
      strides.push_back(whole.strides[i].value());
    }
  auto view = memref::ReinterpretCastOp::create(
      b, whole.base, whole.offset.value(), sizes, strides);
  op.replaceAllUsesWith(
      memref::CastOp::create(b, op.getType(), view).getResult());
  op.erase();
}

/// A result's earlier states are placed in its buffer, but upstream does not
/// see that storing the result overwrites them. So a state that another result
/// may share, such as the zeros of two sums, is copied first.
static void unshareStates(bufferization::MaterializeInDestinationOp op,
                          const bufferization::AnalysisState &state) {
  SmallVector<std::pair<Value, bool>> pending = {{op.getSource(), false}};
  DenseSet<Value> seen;
  while (!pending.empty()) {
    auto [value, isOverwritten] = pending.pop_back_val();
    for (auto alias : state.getAliasingOpOperands(value)) {
      OpOperand &use = *alias.opOperand;
      Value earlier = use.get();
      if (earlier.getDefiningOp<tensor::EmptyOp>() ||
          use.getOwner()->getBlock() != op->getBlock() ||
          !seen.insert(earlier).second)
        continue;
      bool differs = isOverwritten || state.bufferizesToMemoryWrite(use);
      auto mayKeep = [&](OpOperand &other) {
        return &other != &use &&
               (isa<bufferization::MaterializeInDestinationOp>(
                    other.getOwner()) ||
                state.getAliasingValues(other).getNumAliases() > 0);
      };
      if (!differs || llvm::none_of(earlier.getUses(), mayKeep)) {
        pending.emplace_back(earlier, differs);
        continue;
      }
      OpBuilder b(use.getOwner());
      use.set(bufferization::AllocTensorOp::create(
          b, earlier.getLoc(), cast<RankedTensorType>(earlier.getType()),
          ValueRange(), earlier));
    }
  }
}

/// A kernel may overwrite the state that it starts from, if nothing else reads
/// that.
template <typename Op>
static void markNextState(Op op) {
  auto function = dyn_cast<func::FuncOp>(op->getParentOp());
  auto before = dyn_cast_if_present<BlockArgument>(op.getState());
  auto after = dyn_cast_if_present<BlockArgument>(op.getFinalState());
  auto reads = [](Operation *user) {
    return !isa<memref::DimOp>(user) && !isOpTriviallyDead(user);
  };
  if (function && before && after && before.getType() == after.getType() &&
      llvm::count_if(before.getUsers(), reads) == 1)
    function.setArgAttr(
        after.getArgNumber(), kUpdatesAttr,
        mlir::Builder(function).getIndexAttr(before.getArgNumber()));
}

static LogicalResult bufferizeBodies(ModuleOp module) {
  IRRewriter rewriter(module.getContext());
  bufferization::OneShotBufferizationOptions options;
  module.walk([&](bufferization::MaterializeInDestinationOp op) {
    unshareStates(op, bufferization::AnalysisState(options));
  });
  if (failed(bufferization::eliminateEmptyTensors(rewriter, module)))
    return failure();
  copyCarriedTensors(module);
  // Unlike memref.copy, this becomes a parallel loop on any target.
  options.memCpyFn = [](OpBuilder &b, Location loc, Value from, Value to) {
    if (from != to)
      linalg::CopyOp::create(b, loc, from, to);
    return success();
  };
  bufferization::BufferizationState state;
  return bufferization::runOneShotBufferize(module, options, state);
}

/// Upstream has no buffers for arithmetic on tensors, and crashes as it folds
/// some of it.
static WalkResult checkIsLowered(Operation *op) {
  if (isElementwiseOnTensors(op) &&
      !isa<bufferization::BufferizableOpInterface>(op))
    return op->emitOpError("must go through attn-lower-graph first");
  return WalkResult::advance();
}

namespace {

struct BufferizePass : attn::impl::BufferizePassBase<BufferizePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (module.walk(checkIsLowered).wasInterrupted())
      return signalPassFailure();
    FrozenRewritePatternSet patterns = getPreparationPatterns(&getContext());
    for (auto function : llvm::to_vector(module.getOps<func::FuncOp>())) {
      if (!function.isPublic() || function->hasAttr(kShapesAttr))
        continue;
      unsigned inputCount = function.getNumArguments();
      readInputsFromBuffers(function);
      writeResultsToBuffers(function);
      (void)applyPatternsGreedily(function, patterns);
      if (failed(splitOffShapes(function, inputCount)))
        return signalPassFailure();
      placeResultsOfBranches(function);
      growCachesInResults(function);
    }
    if (failed(bufferizeBodies(module)))
      return signalPassFailure();
    module.walk(disambiguate);
    module.walk(markNextState<LinearAttentionOp>);
    module.walk(markNextState<ConvolveOp>);
    skipCopiesOfCachesInPlace(module);
  }
};

} // namespace
