// The rules of attn.recurrence and attn.linear_attention. What they have beyond
// a plain recurrence is spelled as graph ops, and differentiated as those.

#include "dialect/Axes.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Gradient/Recurrence/Backward.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Lowering/Plain.h"
#include "lib/Sizes/Views.h"
#include "lib/Target/Backend.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

static SmallVector<Value> peelEpilogue(Builder &b, LinearAttentionOp op) {
  View output(op.getOutput(), op.getOutputLayoutAttr());
  Value rows = createTensor(
      b,
      llvm::map_to_vector(loopsOf(output.tensor),
                          [&](int64_t i) { return sizeOf(b, output[i]); }),
      b.getF32Type());
  auto bare = cast<LinearAttentionOp>(b.clone(*op));
  bare.getOutputMutable().assign(rows);
  bare.getResult(0).setType(cast<RankedTensorType>(rows.getType()));
  bare.getEpilogue().getBlocks().clear();
  bare.getEpilogueCapturesMutable().clear();
  bare.removeOutputLayoutAttr();

  SmallVector<Value> results(bare.getResults());
  rows = applyEpilogue(b, {op.getEpilogue(), op.getEpilogueCaptures()},
                       results[0]);
  rows = transpose(b, rows, invertPermutationVector(output.layout));
  rows = convertFloats(b, rows, getElementTypeOrSelf(op.getOutput()));
  results[0] = castTo(b, rows, op.getOutput().getType());
  return results;
}

/// Divides each row by √(Σx² + ε), but for a factor that goes into `scale`.
static void normalize(Builder &b, View &rows, std::optional<APFloat> epsilon,
                      double &scale) {
  if (!epsilon)
    return;
  auto width = static_cast<double>(rows[kColumns].staticSize());
  rows.tensor = GroupNormOp::create(
      b, convertFloats(b, rows.tensor, b.getF32Type()), Value(), Value(),
      rows[kColumns].dimension, /*groups=*/1,
      APFloat(epsilon->convertToDouble() / width), /*rms=*/true);
  scale /= std::sqrt(width);
}

using Powers = function_ref<Expr(Expr age)>;

/// A function of the powers of each matrix's γ, as `[batch…, 1, 1]`.
static View mapDecay(Builder &b, LinearAttentionOp op, Exprs sizes,
                     function_ref<Expr(Builder &, Powers)> body) {
  sizes.append(2, indexConstant(b, 1));
  Value result = createTensor(b, sizes, b.getF32Type());
  return View(mapTensors(b, {}, whole(result), [&](Elements) {
    Exprs batch = getPoint(b, result);
    batch.pop_back_n(2);
    return body(b, [&](Expr age) {
      return inlineDecay(op.getDecay(), op.getCaptures(), batch, age,
                         readTensor);
    });
  }));
}

/// log |γ|. Near 1, γ itself has lost most digits of its log, so that is taken
/// of a power near ½.
static Expr logOfDecay(Builder &b, Powers powers) {
  auto logOfPower = [&](Expr age) {
    Expr power = powers(age), negated = -power;
    // Unlike a floor, the small term leaves γ = 0 its gradient.
    return log(select(power < 0, negated, power) + 0x1p-40);
  };
  Expr rough = logOfPower(indexConstant(b, 1));
  Expr age = max(0.5 / max(max(rough, -rough), 0x1p-24), 1).toI32();
  return logOfPower(age) / age.toF32();
}

static Expr signOfDecay(Builder &b, Powers powers) {
  Expr gamma = powers(indexConstant(b, 1));
  return select(gamma < 0, gamma.like(-1), 1);
}

/// The ops that read and write a state accept no such γ.
static bool mayAlternate(LinearAttentionOp op) {
  return !op.getState() && !op.getFinalState() &&
         llvm::any_of(op.getDecay().getOps(), [](Operation &inner) {
           return isa<math::PowFOp, math::FPowIOp>(inner);
         });
}

/// Some of the columns of V, which take part in nothing with the others.
static View sliceColumns(Builder &b, View view, int64_t first, int64_t count) {
  int64_t dimension = view[kColumns].dimension;
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), view.tensor);
  SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(sizes.size(), b.getIndexAttr(1));
  offsets[dimension] = b.getIndexAttr(first);
  sizes[dimension] = b.getIndexAttr(count);
  view.tensor =
      tensor::ExtractSliceOp::create(b, view.tensor, offsets, sizes, strides);
  return view;
}

/// How many of V's columns the backward passes can take at once. Some of them
/// transpose the state, which makes that number the width of their keys.
static std::optional<int64_t> findSliceWidth(Operation *op,
                                             RecurrenceKind kind) {
  std::unique_ptr<Backend> backend = Backend::of(op);
  kind.elementType = Float32Type::get(op->getContext());
  if (!backend || !backend->chooseChunks(kind))
    return std::nullopt;
  std::swap(kind.keyWidth, kind.valueWidth);
  kind.delta = false;
  if (kind.gating == Gating::KeyChannel)
    kind.gating = Gating::ValueChannel;
  while (!backend->chooseChunks(kind)) {
    if (kind.keyWidth <= 1)
      return std::nullopt;
    kind.keyWidth = llvm::divideCeilSigned(kind.keyWidth, 2);
  }
  return kind.keyWidth;
}

static void runInSlices(const PlainRecurrence &x, int64_t width,
                        Adjoints &adjoints) {
  int64_t all = x.value[kColumns].staticSize();
  if (ShapedType::isDynamic(width) || width >= all)
    return runBackwardPasses(x, adjoints);
  for (int64_t first = 0; first < all; first += width) {
    PlainRecurrence slice = x;
    int64_t count = std::min(width, all - first);
    slice.value = sliceColumns(adjoints.b, x.value, first, count);
    for (auto *view : {&slice.state, &slice.ofOutput, &slice.ofFinalState})
      if (*view)
        *view = sliceColumns(adjoints.b, **view, first, count);
    runBackwardPasses(slice, adjoints);
  }
}

static std::optional<View> viewIfAny(Value tensor,
                                     DenseI64ArrayAttr layout = {}) {
  return tensor ? std::optional(View(tensor, layout)) : std::nullopt;
}

static LogicalResult fusedRecurrence(LinearAttentionOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  if (op.getResiduals() || op.getCheckpoints() || op.getGatesValues())
    return refuseGradient(op) << ", since it is part of a backward pass";
  if (!op.getEpilogue().empty())
    return adjoints.rewrite(op, [&] { return peelEpilogue(b, op); });

  std::optional<int64_t> width = findSliceWidth(op, op.getKind());
  if (!width)
    return refuseGradient(op) << ", since its state does not fit the chip";

  PlainRecurrence x = {
      .query = View(op.getQuery(), op.getQueryLayoutAttr()),
      .key = View(op.getKey(), op.getKeyLayoutAttr()),
      .value = View(op.getValue(), op.getValueLayoutAttr()),
      .gate = viewIfAny(op.getGate(), op.getGateLayoutAttr()),
      .beta = viewIfAny(op.getBeta(), op.getBetaLayoutAttr()),
      .state = viewIfAny(op.getState()),
      .ofOutput =
          viewIfAny(adjoints.of(op.getResult(0)), op.getOutputLayoutAttr()),
      .ofFinalState = viewIfAny(
          op.getFinalState() ? adjoints.of(op.getResult(1)) : Value()),
      .sequences = op.getSequences(),
      .offset = op.getOffset(),
      .batch = llvm::map_to_vector<4>(
          op.getBatch(), [&](Extent extent) { return sizeOf(b, extent); }),
      .queryScale = op.getQueryScale().convertToDouble(),
      .keyScale = op.getKeyScale().convertToDouble(),
      .delta = op.getDelta()};
  return adjoints.sweep([&] {
    normalize(b, x.query, op.getQueryEpsilon(), x.queryScale);
    normalize(b, x.key, op.getKeyEpsilon(), x.keyScale);
    if (!op.getDecay().empty())
      x.gate = mapDecay(b, op, x.batch, logOfDecay);
    if (mayAlternate(op))
      x.sign = mapDecay(b, op, x.batch, signOfDecay);
    runInSlices(x, *width, adjoints);
  });
}

/// Adds dimensions of 1: `after` at the end, and in front until it is a matrix.
static View viewAsMatrices(Builder &b, Value tensor, int64_t after) {
  int64_t rank = rankOf(tensor),
          before = std::max<int64_t>(2 - rank - after, 0);
  SmallVector<OpFoldResult> sizes(before, b.getIndexAttr(1));
  sizes.append(tensor::getMixedSizes(b, b.getLoc(), tensor));
  sizes.append(after, b.getIndexAttr(1));
  SmallVector<ReassociationIndices> groups(rank);
  for (int64_t i = 0; rank > 0 && i < std::ssize(sizes); ++i)
    groups[std::clamp<int64_t>(i - before, 0, rank - 1)].push_back(i);
  return viewOf(expand(b, tensor, groups, sizes));
}

static LogicalResult recurrence(RecurrenceOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value gate = op.getGate();
  bool gatesKeys = gate && rankOf(gate) > 0 && atColumns(shapeOf(gate)) != 1;
  std::optional<int64_t> width = findSliceWidth(
      op, {.keyWidth = atColumns(shapeOf(op.getKey())),
           .valueWidth = atColumns(shapeOf(op.getValue())),
           .gating = gatesKeys ? Gating::KeyChannel : Gating::Token,
           .delta = op.getDelta()});
  if (!width || getComputeType(op).isF64())
    return adjoints.through(op, [&] { return op.decompose(b); });

  double queryScale = op.getScale().convertToDouble(), keyScale = 1;
  Value ofOutput = adjoints.of(op.getResult());
  PlainRecurrence x = {
      .query = viewOf(op.getQuery(), /*transposed=*/false, &queryScale),
      .key = viewOf(op.getKey(), /*transposed=*/false, &keyScale),
      .value = viewOf(op.getValue()),
      .state = viewIfAny(op.getState()),
      .ofOutput = ofOutput ? std::optional(viewOf(ofOutput)) : std::nullopt,
      .ofFinalState = viewIfAny(adjoints.of(op.getFinalState())),
      .sequences = op.getSequences(),
      .batch = sizesOf(b, op.getGrouped() ? op.getQuery() : op.getValue()),
      .queryScale = queryScale,
      .keyScale = keyScale,
      .delta = op.getDelta()};
  x.batch.pop_back_n(2);
  return adjoints.sweep([&] {
    if (gate)
      x.gate = viewAsMatrices(b, gate, /*after=*/0);
    if (op.getBeta())
      x.beta = viewAsMatrices(b, op.getBeta(), /*after=*/1);
    runInSlices(x, *width, adjoints);
  });
}

void attachRecurrenceRules(MLIRContext *context) {
  attachRule<recurrence, RecurrenceOp>(context);
  attachRule<fusedRecurrence, LinearAttentionOp>(context);
}

} // namespace attn
