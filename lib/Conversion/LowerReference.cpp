// The oracle: a fused op becomes the graph that defines it, and every graph
// computes in f64. attn-lower-graph takes it from there.

#include "attn/Passes.h"
#include "lib/Transforms/MapTensors.h"
#include "lib/Transforms/Sizes.h"
#include "lib/Transforms/WidenFloats.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/IRMapping.h"

namespace attn {
#define GEN_PASS_DEF_LOWERREFERENCEPASS
#include "attn/Passes.h.inc"

using namespace mlir;
using Layout = std::optional<ArrayRef<int64_t>>;

static RankedTensorType dynamicTensor(size_t rank, Type element) {
  return RankedTensorType::get(SmallVector<int64_t>(rank, ShapedType::kDynamic),
                               element);
}

static Value transpose(Builder &b, Value tensor, Layout layout) {
  if (!layout)
    return tensor;
  auto type = cast<ShapedType>(tensor.getType());
  Value empty =
      createEmpty(b, type.clone(applyPermutation(type.getShape(), *layout)),
                  applyPermutation(sizesOf(b, tensor), *layout));
  return linalg::TransposeOp::create(b, tensor, empty, *layout)->getResult(0);
}

/// Copies the matrices of `operand` so that there is one for each of `batch`.
static Value repeat(Builder &b, Value operand, ArrayRef<Expr> batch) {
  Exprs own = sizesOf(b, operand), sizes(batch);
  sizes.append(own.end() - 2, own.end());
  Value empty = createEmpty(
      b, dynamicTensor(sizes.size(), getElementTypeOrSelf(operand)), sizes);
  return mapTensors(b, {}, {empty, loopsOf(empty)}, [&](ArrayRef<Expr>) {
    SmallVector<Value> indices;
    for (auto [i, size] : llvm::enumerate(own)) {
      size_t loop = sizes.size() - own.size() + i;
      Expr copies = sizes[loop] / size;
      indices.push_back(loopIndex(b, loop) / copies);
    }
    return Expr(b, tensor::ExtractOp::create(b, operand, indices));
  });
}

static Expr inlineRegion(Builder &b, Region &region, ValueRange arguments) {
  IRMapping values;
  values.map(region.getArguments(), arguments);
  for (Operation &op : region.front().without_terminator()) {
    auto read = dyn_cast<ReadOp>(op);
    if (!read) {
      b.clone(op, values);
      continue;
    }
    SmallVector<Value> indices;
    for (Value index : read.getIndices())
      indices.push_back(Expr(b, values.lookup(index)).toIndex());
    values.map(
        read.getResult(),
        tensor::ExtractOp::create(b, values.lookup(read.getTable()), indices));
  }
  return {b, values.lookup(region.front().getTerminator()->getOperand(0))};
}

static Value applyRegions(Builder &b, AttentionOp op, Value dots) {
  return mapTensors(b, {}, {dots, loopsOf(dots)}, [&](ArrayRef<Expr> x) {
    Expr score = x[0];
    SmallVector<Value> arguments = {score};
    for (int64_t loop : loopsOf(dots))
      arguments.push_back(loopIndex(b, loop));
    llvm::append_range(arguments, op.getCaptures());
    if (!op.getScore().empty())
      score = inlineRegion(b, op.getScore(), arguments);
    if (op.getMask().empty())
      return score;
    return select(
        inlineRegion(b, op.getMask(), ArrayRef(arguments).drop_front()), score,
        -INFINITY);
  });
}

static void expand(AttentionOp op) {
  Builder b(op.getLoc(), op);
  Exprs batch = sizesOf(b, op.getOutputs()[0]);
  std::optional<SmallVector<int64_t>> inverse;
  if (Layout layout = op.getOutputLayout()) {
    batch = applyPermutation(batch, *layout);
    inverse = invertPermutationVector(*layout);
  }
  batch.pop_back_n(2);
  auto prepare = [&](Value operand, Layout layout, Value table) {
    operand = transpose(b, operand, layout);
    if (table)
      operand = PagedOp::create(
          b, dynamicTensor(4, getElementTypeOrSelf(operand)), operand, table);
    return repeat(b, operand, batch);
  };
  Value q = prepare(op.getQuery(), op.getQueryLayout(), {});
  Value k = prepare(op.getKey(), op.getKeyLayout(), op.getPageTable());
  Value v = prepare(op.getValue(), op.getValueLayout(), op.getPageTable());

  Type matrices = dynamicTensor(op.getRank(), b.getF32Type());
  Value dots = MatmulOp::create(b, matrices, q, k, /*transpose_rhs=*/true);
  Value scaled = ScaleOp::create(b, dots, Value(),
                                 b.getFloatAttr(b.getF64Type(), op.getScale()));
  Value scores = applyRegions(b, op, scaled);
  Value weights = SoftmaxOp::create(b, scores, Value());
  Value output = MatmulOp::create(b, matrices, weights, v);
  SmallVector<Value> results = {transpose(b, output, inverse)};
  if (op.getNumResults() == 2)
    results.push_back(LogSumExpOp::create(
        b, dynamicTensor(op.getRank() - 1, b.getF32Type()), scores));

  for (auto [result, value] : llvm::zip_equal(op.getResults(), results))
    result.replaceAllUsesWith(tensor::CastOp::create(
        b, result.getType(),
        convertFloats(b, value, getElementTypeOrSelf(result))));
  op.erase();
}

static Value expandOutput(Builder &b, ProductOp op, unsigned output) {
  Exprs batch = sizesOf(b, op.getOutputs()[output]);
  batch.pop_back_n(2);
  Value input = repeat(b, op.getInput(), batch);
  Value sums = MatmulOp::create(
      b, dynamicTensor(op.getRank(), b.getF32Type()), input,
      repeat(b, op.getWeights()[output], batch), op.getTransposeWeights());
  if (Region &epilogue = op.getEpilogues()[output]; !epilogue.empty())
    sums = mapTensors(b, {}, whole(sums), [&](ArrayRef<Expr> x) {
      SmallVector<Value> arguments = {x[0]};
      for (int64_t loop : loopsOf(sums))
        arguments.push_back(loopIndex(b, loop));
      llvm::append_range(arguments, op.getCaptures());
      return inlineRegion(b, epilogue, arguments);
    });
  if (int64_t headWidth = op.getHeadWidth(output))
    return RotateOp::create(b, sums, op.getRotation(), *op.getPairing(),
                            headWidth);
  return sums;
}

static void expand(ProductOp op) {
  Builder b(op.getLoc(), op);
  for (OpResult result : op->getResults()) {
    Value exact = expandOutput(b, op, result.getResultNumber());
    result.replaceAllUsesWith(tensor::CastOp::create(
        b, result.getType(),
        convertFloats(b, exact, getElementTypeOrSelf(result))));
  }
  op.erase();
}

namespace {

struct LowerReferencePass : impl::LowerReferencePassBase<LowerReferencePass> {
  void runOnOperation() override {
    WalkResult result = getOperation().walk([](AttentionOp op) -> WalkResult {
      if (!op.hasPureTensorSemantics())
        return op.emitOpError("has a reference only on tensors");
      expand(op);
      return success();
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    result = getOperation().walk([](ProductOp op) -> WalkResult {
      if (!op.hasPureTensorSemantics() || op.getPacked())
        return op.emitOpError(
            "has a reference only on tensors that are not packed");
      expand(op);
      return success();
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      widenFloats(function.getBody(), Float64Type::get(&getContext()));
  }
};

} // namespace
} // namespace attn
