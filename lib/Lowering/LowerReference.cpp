// The oracle: a fused op becomes the graph that defines it, and every graph
// computes in f64. attn-lower-graph takes it from there.

#include "dialect/MapTensors.h"
#include "dialect/ProductOps.h"
#include "dialect/Shapes.h"
#include "dialect/TokenLoop.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/RowEpilogue.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/StoreLoads.h"
#include "lib/Lowering/Plain.h"
#include "lib/Lowering/Reference.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace attn {
#define GEN_PASS_DEF_LOWERREFERENCEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static RankedTensorType dynamicTensor(size_t rank, Type element) {
  return RankedTensorType::get(SmallVector<int64_t>(rank, ShapedType::kDynamic),
                               element);
}

/// Copies the matrices of `operand` so that there is one for each of `batch`.
static Value repeat(Builder &b, Value operand, ArrayRef<Expr> batch) {
  Exprs own = sizesOf(b, operand), sizes(batch);
  sizes.append(own.end() - 2, own.end());
  Value empty = createEmpty(
      b, dynamicTensor(sizes.size(), getElementTypeOrSelf(operand)), sizes);
  return mapTensors(b, {}, whole(empty), [&](ArrayRef<Expr>) {
    Exprs indices;
    for (auto [i, size] : llvm::enumerate(own)) {
      size_t loop = sizes.size() - own.size() + i;
      Expr copies = sizes[loop] / size;
      indices.push_back(loopIndex(b, loop) / copies);
    }
    return extract(b, operand, indices);
  });
}

/// Replaces each element by a function of it, its row's coordinates and its
/// column.
static Value
mapElements(Builder &b, Value tensor,
            function_ref<Expr(Expr, ArrayRef<Expr> row, Expr column)> body) {
  return mapTensors(b, {}, whole(tensor), [&](ArrayRef<Expr> x) {
    Exprs row = getPoint(b, tensor);
    Expr column = row.pop_back_val();
    return body(x[0], row, column);
  });
}

Value applyEpilogue(Builder &b, const RowEpilogue &epilogue, Value rows) {
  auto apply = [&](auto part) {
    rows = mapElements(b, rows, [&](Expr x, ArrayRef<Expr> row, Expr column) {
      return (epilogue.*part)(x, row, column, readTensor);
    });
  };
  if (epilogue.hasFirstPart())
    apply(&RowEpilogue::inlineFirstPart);
  if (NormalizeOp norm = epilogue.getNorm())
    rows =
        GroupNormOp::create(b, rows, Value(), Value(), loopsOf(rows).back(),
                            norm.getGroups(), norm.getEpsilon(), norm.getRms());
  if (epilogue.hasSecondPart())
    apply(&RowEpilogue::inlineSecondPart);
  return rows;
}

/// One yielded value of a region of `op`, within a map over `matrices`.
static Expr inlineYielded(Builder &b, auto op, Region &region,
                          ArrayRef<Expr> leading, Value matrices,
                          unsigned position = 0) {
  SmallVector<Value> arguments = unwrap(leading);
  llvm::append_range(arguments, getPoint(b, matrices));
  llvm::append_range(arguments, op.getCaptures());
  IRMapping values;
  values.map(region.getArguments(), arguments);
  return inlineValue(b, region, region.front().back().getOperand(position),
                     values, readTensor);
}

/// The scaled product of each segment of Q and K.
static SmallVector<Value> multiplySegments(Builder &b, AttentionOp op, Value q,
                                           Value k) {
  auto multiply = [&](Value lhs, Value rhs) -> Value {
    Value dots =
        MatmulOp::create(b, dynamicTensor(op.getRank(), b.getF32Type()), lhs,
                         rhs, /*transpose_rhs=*/true);
    return ScaleOp::create(b, dots, Value(), op.getScaleAttr());
  };
  if (!op.getSegments())
    return {multiply(q, k)};

  SmallVector<Value> products;
  SmallVector<OpFoldResult> offsets(op.getRank(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(op.getRank(), b.getIndexAttr(1));
  int64_t first = 0;
  for (int64_t width : op.getSegmentsAttr().asArrayRef()) {
    offsets.back() = b.getIndexAttr(std::exchange(first, first + width));
    auto slice = [&](Value operand) {
      auto sizes = tensor::getMixedSizes(b, b.getLoc(), operand);
      sizes.back() = b.getIndexAttr(width);
      return tensor::ExtractSliceOp::create(b, operand, offsets, sizes,
                                            strides);
    };
    Value lhs = slice(q);
    products.push_back(multiply(lhs, slice(k)));
  }
  return products;
}

/// What `score` yields at `position`, or `hidden` where the mask is false.
static Value computeScores(Builder &b, AttentionOp op, ArrayRef<Value> products,
                           unsigned position, double hidden) {
  Value last = products.back();
  auto others = llvm::map_to_vector(products.drop_back(), whole);
  return mapTensors(b, others, whole(last), [&](ArrayRef<Expr> x) {
    Expr score = op.getScore().empty()
                     ? x[0]
                     : inlineYielded(b, op, op.getScore(), x, last, position);
    if (op.getMask().empty())
      return score;
    return select(inlineYielded(b, op, op.getMask(), {}, last), score, hidden);
  });
}

Value fillFloats(Builder &b, ArrayRef<Expr> sizes, double number) {
  Value empty =
      createEmpty(b, dynamicTensor(sizes.size(), b.getF32Type()), sizes);
  return linalg::FillOp::create(b, f32Constant(b, number).value(), empty)
      .getResult(0);
}

static Value reduceRows(Builder &b, AttentionOp op, ArrayRef<Value> products) {
  Reducer reducer = {*op.getReduction()};
  double identity = reducer.identity();
  Region &score = op.getScore();
  unsigned last = score.empty() ? 0 : score.front().back().getNumOperands() - 1;
  Value terms = computeScores(b, op, products, last, identity);
  Value rows =
      fillFloats(b, ArrayRef<Expr>(sizesOf(b, terms)).drop_back(), identity);
  return mapTensors(b, whole(terms), whole(rows),
                    [&](ArrayRef<Expr> x) { return reducer(x[1], x[0]); });
}

/// weights · V, in which a key without weight adds nothing, whatever its value.
static Value sumValues(Builder &b, Value weights, Value v) {
  if (weights.getDefiningOp<SoftmaxOp>())
    return MatmulOp::create(b, weights.getType(), weights, v);
  Exprs sizes = sizesOf(b, weights);
  sizes.back() = sizeOf(b, {v, kColumns});
  auto key = static_cast<int64_t>(sizes.size());
  Indexed lhs = whole(weights), rhs = whole(v);
  lhs.loops[key - 1] = rhs.loops[key - 2] = key;
  return mapTensors(b, {lhs, rhs}, whole(fillFloats(b, sizes, 0)),
                    [](ArrayRef<Expr> x) {
                      Expr term = x[0] * x[1].toF32();
                      return x[2] + select(equal(x[0], 0), 0, term);
                    });
}

static Exprs batchOf(Builder &b, const View &output) {
  Exprs batch = applyPermutation(sizesOf(b, output.tensor), output.layout);
  batch.pop_back_n(2);
  return batch;
}

void replaceByGraph(Builder &b, Operation *op, ValueRange results) {
  for (auto [result, value] : llvm::zip_equal(op->getResults(), results))
    result.replaceAllUsesWith(tensor::CastOp::create(
        b, result.getType(),
        convertFloats(b, value, getElementTypeOrSelf(result))));
  op->erase();
}

/// `results` begins with the product of weights and values.
static void finish(Builder &b, auto op, MutableArrayRef<Value> results) {
  results[0] = applyEpilogue(b, {op.getEpilogue(), op.getEpilogueCaptures()},
                             results[0]);
  if (auto layout = op.getOutputLayout())
    results[0] = transpose(b, results[0], invertPermutationVector(*layout));
  replaceByGraph(b, op, results);
}

PlainScores::PlainScores(Builder &b, AttentionOp op) {
  Exprs batch = batchOf(b, View(op.getOutputs()[0], op.getOutputLayoutAttr()));
  auto prepare = [&](const View &view, Value table) {
    Value operand = transpose(b, view.tensor, view.layout);
    if (table)
      operand = PagedOp::create(
          b, dynamicTensor(4, getElementTypeOrSelf(operand)), operand, table);
    return repeat(b, operand, batch);
  };
  query = prepare(queryOf(op), {});
  key = prepare(keyOf(op), op.getPageTable());
  value = prepare(valueOf(op), op.getPageTable());
  products = multiplySegments(b, op, query, key);
  scores =
      computeScores(b, op, products, 0, op.getUnnormalized() ? 0 : -INFINITY);
}

/// Each row's shift, and its sum of exp(score − shift).
static std::array<Value, 2> computeShiftAndSum(Builder &b, Value scores) {
  Exprs rows = sizesOf(b, scores);
  rows.pop_back();
  Value shifts = mapTensors(
      b, whole(scores), whole(fillFloats(b, rows, -INFINITY)), [&](Elements x) {
        // It is stored as an f32, and the sum has to go with that. Bitcasts
        // keep their types in the reference.
        Value bits = arith::BitcastOp::create(b, b.getI32Type(), x[0]);
        return max(x[1],
                   Expr(b, arith::BitcastOp::create(b, b.getF32Type(), bits)));
      });
  Value sums =
      mapTensors(b, {whole(scores), whole(shifts)},
                 whole(fillFloats(b, rows, 0)), [](Elements x) {
                   Expr term = exp(x[0] - x[1]);
                   return x[2] + select(equal(x[0], -INFINITY), 0, term);
                 });
  return {shifts, sums};
}

static void expand(AttentionBackwardOp op) { expandBackward(op); }

static void expand(AttentionOp op) {
  Builder b(op.getLoc(), op);
  PlainScores plain(b, op);
  Value scores = plain.scores;
  Value weights = op.getUnnormalized()
                      ? scores
                      : Value(SoftmaxOp::create(b, scores, Value()));
  if (!op.getWeight().empty())
    weights = mapTensors(b, {}, whole(weights), [&](ArrayRef<Expr> x) {
      Expr weight = inlineYielded(b, op, op.getWeight(), x, weights);
      return select(equal(x[0], 0), 0, weight);
    });
  SmallVector<Value> results = {sumValues(b, weights, plain.value)};
  if (op.getReduction())
    results.push_back(reduceRows(b, op, plain.products));
  else if (op.getNumResults() == 3)
    llvm::append_range(results, computeShiftAndSum(b, scores));
  else if (op.getNumResults() == 2)
    results.push_back(LogSumExpOp::create(
        b, dynamicTensor(op.getRank() - 1, b.getF32Type()), scores));
  finish(b, op, results);
}

static Value applyLayout(Builder &b, Value operand, DenseI64ArrayAttr layout) {
  return operand ? transpose(b, operand, View(operand, layout).layout)
                 : Value();
}

/// Q or K, after its norm and its scale.
static Value prepareRows(Builder &b, Value rows, FloatAttr epsilon,
                         const APFloat &scale) {
  rows = convertFloats(b, rows, b.getF32Type());
  if (epsilon) {
    Value squares = mapTensors(
        b, whole(rows),
        fillAlong(b, rows, ArrayRef<int64_t>(loopsOf(rows)).drop_back(),
                  b.getF32Type(), epsilon.getValueAsDouble()),
        [](Elements x) { return x[1] + x[0] * x[0]; });
    rows = mapTensors(b, whole(squares), whole(rows),
                      [](Elements x) { return x[1] / sqrt(x[0]); });
  }
  return ScaleOp::create(b, rows, Value(),
                         b.getFloatAttr(b.getF64Type(), scale));
}

/// The quadratic form, which needs no loop over positions.
static SmallVector<Value> expandRetention(Builder &b, LinearAttentionOp op,
                                          const RecurrenceOperands &operands,
                                          ArrayRef<Expr> batch) {
  auto prepare = [&](Value operand) {
    return convertFloats(b, repeat(b, operand, batch), b.getF32Type());
  };
  Value q = prepare(operands.query), k = prepare(operands.key);
  Value v = prepare(operands.value);
  Value state = operands.state ? prepare(operands.state) : Value();
  Expr keys = sizeOf(b, {k, kRows}), offset(b, op.getOffset());

  auto multiply = [&](Value lhs, Value rhs, bool transposed = false) -> Value {
    return MatmulOp::create(b, q.getType(), lhs, rhs, transposed);
  };
  auto decay = [&](Value matrices, function_ref<Expr(Expr, Expr)> ageAt) {
    return mapElements(
        b, matrices, [&](Expr x, ArrayRef<Expr> row, Expr column) {
          Expr age = ageAt(row.back(), column);
          Expr power = inlineDecay(op.getDecay(), op.getCaptures(),
                                   row.drop_back(), max(age, 0), readTensor);
          Expr decayed = x * power;
          return select(age >= 0, decayed, 0);
        });
  };

  Value weights = decay(multiply(q, k, /*transposed=*/true),
                        [&](Expr i, Expr j) { return i + offset - j; });
  SmallVector<Value> results = {multiply(weights, v)};
  if (state) {
    Value earlier =
        decay(multiply(q, state), [](Expr i, Expr) { return i + 1; });
    results[0] = arith::AddFOp::create(b, results[0], earlier);
  }
  if (op.getNumResults() == 2) {
    Loops swapped = loopsOf(k);
    std::ranges::reverse(MutableArrayRef(swapped).take_back(2));
    Value aged = decay(k, [&](Expr j, Expr) { return keys - 1 - j; });
    results.push_back(multiply(transpose(b, aged, swapped), v));
    if (state)
      results[1] = arith::AddFOp::create(
          b, results[1], decay(state, [&](Expr, Expr) { return keys; }));
  }
  return results;
}

static void expand(LinearAttentionOp op) {
  Builder b(op.getLoc(), op);
  RecurrenceOperands operands = {
      .query = applyLayout(b, op.getQuery(), op.getQueryLayoutAttr()),
      .key = applyLayout(b, op.getKey(), op.getKeyLayoutAttr()),
      .value = applyLayout(b, op.getValue(), op.getValueLayoutAttr()),
      .gate = applyLayout(b, op.getGate(), op.getGateLayoutAttr()),
      .beta = applyLayout(b, op.getBeta(), op.getBetaLayoutAttr()),
      .state = op.getState(),
      .sequences = op.getSequences()};
  operands.query = prepareRows(b, operands.query, op.getQueryEpsilonAttr(),
                               op.getQueryScale());
  operands.key =
      prepareRows(b, operands.key, op.getKeyEpsilonAttr(), op.getKeyScale());
  Exprs batch = llvm::map_to_vector<4>(
      op.getBatch(), [&](Extent extent) { return sizeOf(b, extent); });
  if (op.isRetention()) {
    SmallVector<Value> results = expandRetention(b, op, operands, batch);
    return finish(b, op, results);
  }

  if (op.getGrouped())
    batch.back() = sizeOf(b, {operands.value, kHeads});
  if (operands.beta) {
    SmallVector<ReassociationIndices> groups;
    for (int64_t i : llvm::drop_end(loopsOf(operands.beta)))
      groups.push_back({i});
    groups.back().push_back(std::ssize(groups));
    operands.beta = collapse(b, operands.beta, groups);
  }
  RecurrenceOperands computed = runTokenLoop(
      b, operands,
      {.type = b.getF32Type(),
       .batch = batch,
       .delta = op.getDelta(),
       .grouped = op.getGrouped(),
       .gatesValues = op.getGatesValues(),
       .wantsResiduals = op.getResiduals() != nullptr,
       .every = op.getCheckpoints() ? op.getEveryAttr().getInt() : 0});
  SmallVector<Value> results;
  for (auto [destination, result] :
       {std::pair<Value, Value>(op.getOutput(), computed.output),
        {op.getResiduals(), computed.residuals},
        {op.getCheckpoints(), computed.checkpoints},
        {op.getFinalState(), computed.finalState}})
    if (destination)
      results.push_back(result);
  finish(b, op, results);
}

static void expand(ConvolveOp op) {
  Builder b(op.getLoc(), op);
  auto plain = CausalConvOp::create(
      b, cast<ShapedType>(op.getOutput().getType()).clone(b.getF32Type()),
      dynamicTensor(shapeOf(op.getOutput()).size(), b.getF32Type()),
      op.getInput(), op.getWeight(), op.getBias(), op.getState(),
      op.getSequences(), op.getDilation(), op.getChannelsLast());
  SmallVector<Value> results(
      plain->getResults().take_front(op.getNumResults()));
  results[0] =
      applyEpilogue(b, {op.getEpilogue(), op.getCaptures()}, results[0]);
  replaceByGraph(b, op, results);
}

static Value expandOutput(Builder &b, ProductOp op, unsigned output) {
  Exprs batch = batchOf(b, View(op.getRowExtent(0).tensor));
  Value input = op.getInput();
  if (op.getTransposeInput()) {
    Loops order = loopsOf(input);
    std::swap(atRows(order), atColumns(order));
    input = transpose(b, input, order);
  }
  input = repeat(b, input, batch);
  Value sums = MatmulOp::create(
      b, dynamicTensor(op.getRank(), b.getF32Type()), input,
      repeat(b, op.getWeights()[output], batch), op.getTransposeWeights());
  if (Region &epilogue = op.getEpilogues()[output]; !epilogue.empty())
    sums = mapTensors(b, {}, whole(sums), [&](ArrayRef<Expr> x) {
      return inlineYielded(b, op, epilogue, x, sums);
    });
  if (int64_t headWidth = op.getHeadWidth(output))
    sums = RotateOp::create(b, sums, op.getRotation(), *op.getPairing(),
                            headWidth);
  if (!op.isCache(output))
    return sums;
  Value cache = convertFloats(b, op.getOutputs()[output], b.getF32Type());
  Value heads = createInferred<SplitHeadsOp>(b, b.getF32Type(), sums,
                                             atHeads(shapeOf(cache)));
  return AppendOp::create(b, heads, cache, op.getPositions());
}

static void expand(ProductOp op) {
  Builder b(op.getLoc(), op);
  SmallVector<Value> results;
  for (unsigned output : llvm::seq(op.getNumResults()))
    results.push_back(expandOutput(b, op, output));
  replaceByGraph(b, op, results);
}

namespace {

struct LowerReferencePass : impl::LowerReferencePassBase<LowerReferencePass> {
  void runOnOperation() override {
    storeLoads(getOperation());
    WalkResult result = getOperation().walk([](Operation *op) {
      return TypeSwitch<Operation *, WalkResult>(op)
          .Case<AttentionOp, AttentionBackwardOp, LinearAttentionOp,
                ConvolveOp>([](auto fused) -> WalkResult {
            if (!fused.hasPureTensorSemantics())
              return fused.emitOpError("has a reference only on tensors");
            expand(fused);
            return success();
          })
          .Case([](ProductOp product) -> WalkResult {
            if (!product.hasPureTensorSemantics() || product.getPacked())
              return product.emitOpError(
                  "has a reference only on tensors that are not packed");
            expand(product);
            return success();
          })
          .Default(WalkResult::advance());
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!usesBuffers(function))
        widenFloats(function.getBody(), Float64Type::get(&getContext()));
  }
};

} // namespace
} // namespace attn
