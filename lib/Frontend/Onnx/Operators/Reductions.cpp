// Reductions, softmax and the normalisations.

#include "dialect/CumulativeOps.h"
#include "lib/Frontend/Onnx/Node.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn::import {
namespace {

enum class Fold : uint8_t { Sum, Product, Max, Min };

struct Reduction {
  Fold fold;
  /// Applies to each element.
  Expr (*before)(Expr) = nullptr;
  /// Applies to the result, and takes the number of elements.
  Expr (*after)(Expr, Expr) = nullptr;
};

} // namespace

static Term identityOf(Fold fold, Type type) {
  if (fold == Fold::Sum || fold == Fold::Product)
    return fold == Fold::Product;
  if (isa<FloatType>(type))
    return fold == Fold::Max ? -INFINITY : INFINITY;
  unsigned bits = type.getIntOrFloatBitWidth();
  return fold == Fold::Max ? llvm::minIntN(bits) : llvm::maxIntN(bits);
}

static Expr combine(Fold fold, Expr lhs, Expr rhs) {
  if (fold == Fold::Sum || fold == Fold::Product)
    return fold == Fold::Sum ? lhs + rhs : lhs * rhs;
  return fold == Fold::Max ? maximum(lhs, rhs) : minimum(lhs, rhs);
}

static Expr square(Expr x) { return x * x; }

static Expr average(Expr sum, Expr count) {
  return isa<FloatType>(sum.type()) ? sum / count
                                    : apply<arith::DivSIOp>(sum, max(count, 1));
}

/// The result keeps each of `axes` as a 1, and has at least f32's precision.
static Tensor reduceAxes(Emitter &emit, const Tensor &input,
                         ArrayRef<int64_t> axes, const Reduction &how) {
  Loops kept;
  Shape shape = input.shape;
  Size count = 1;
  for (int64_t i : llvm::seq(input.rank())) {
    if (llvm::is_contained(axes, i))
      count = count * std::exchange(shape[i], 1);
    else
      kept.push_back(i);
  }
  Type type = input.isBoolean() ? emit.b.getI8Type() : widened(input.element());
  auto step = [&](Elements x) {
    Expr element = x[0].to(type);
    return combine(how.fold, x[1], how.before ? how.before(element) : element);
  };
  Term identity = input.isBoolean() ? Term(how.fold != Fold::Max)
                                    : identityOf(how.fold, type);
  Tensor result;
  if (input.known && kept.empty()) {
    Expr total = constant(emit.prologue, type, identity);
    for (Value element : *input.known)
      total = step({Expr(emit.prologue, element), total});
    result = emit.fromScalars(type, {}, total.value());
  } else {
    result = emit.reduce(type, input.shape,
                         Operand{input, loopRange(0, input.rank())}, kept,
                         identity, step);
  }
  if (how.after)
    result = emit.map(type, result, [&](Elements x) {
      return how.after(x[0], emit.index(count).to(type));
    });
  return emit.reshape(result, shape);
}

static Tensor dropAxes(const Node &node, const Tensor &tensor,
                       ArrayRef<int64_t> axes) {
  if (node.integer("keepdims", 1))
    return tensor;
  Shape shape;
  for (auto [i, size] : llvm::enumerate(tensor.shape))
    if (!llvm::is_contained(axes, i))
      shape.push_back(size);
  return node.emit.reshape(tensor, shape);
}

static Integers reducedAxes(const Node &node) {
  int64_t rank = node[0].rank();
  Integers axes = node.integers("axes", 1).value_or(Integers());
  if (axes.empty() && !node.integer("noop_with_empty_axes", 0))
    return loopRange(0, rank);
  return normalize(axes, rank);
}

static Operator reduction(StringLiteral name, Reduction how) {
  auto convert = [=](const Node &node) -> Tensors {
    const Tensor &input = node[0];
    if (input.isBoolean() && how.fold != Fold::Max && how.fold != Fold::Min)
      refuse("it does not take booleans");
    Integers axes = reducedAxes(node);
    // A mean or a norm may fit the type where the sum before it does not.
    Type type = input.element();
    if (how.after && !input.isFloat())
      type = how.after == average ? Type(node.emit.b.getI64Type())
                                  : node.emit.b.getF64Type();
    Tensor result =
        reduceAxes(node.emit, node.emit.convert(input, type), axes, how);
    return {dropAxes(node, node.emit.convert(result, input.element()), axes)};
  };
  return {name, 2, convert, "axes keepdims noop_with_empty_axes"};
}

/// The first or last position of the extreme element.
static Tensors findExtreme(const Node &node, Fold fold) {
  Emitter &emit = node.emit;
  const Tensor &input = node[0];
  int64_t axis = normalize(node.integer("axis", 0), input.rank());
  emit.symbols.require(emit.symbols.valueOf(input.shape[axis]) > 0,
                       "it has no element to choose", {});
  Tensor extreme = reduceAxes(emit, input, axis, {fold});
  Fold among = node.integer("select_last_index", 0) ? Fold::Max : Fold::Min;
  Type index = emit.b.getI64Type();
  Loops loops = loopRange(0, input.rank());
  Tensor positions = emit.compute(
      index, input.shape, {{input, loops}, {extreme, loops}}, {},
      [&](Point point, Elements x) {
        Expr isExtreme = equal(x[0].to(x[1].type()), x[1]);
        isExtreme = isExtreme | notEqual(x[0], x[0]);
        return select(isExtreme, point[axis].toI64(), identityOf(among, index));
      });
  return {dropAxes(node, reduceAxes(emit, positions, axis, {among}), axis)};
}

template <typename Op>
static Tensors accumulate(const Node &node) {
  const Tensor &input = node[0];
  Integers given = node.constants(1);
  if (given.size() != 1 || input.isBoolean())
    refuse("it takes numbers and one axis");
  Value totals = Op::create(node.emit.b, input.value.getType(), input.value,
                            normalize(given[0], input.rank()),
                            node.integer("exclusive", 0) != 0,
                            node.integer("reverse", 0) != 0);
  return {node.emit.withShape(totals, input.shape)};
}

Tensor softmax(Emitter &emit, const Tensor &scores) {
  return emit.withShape(SoftmaxOp::create(emit.b, scores.value, Value()),
                        scores.shape);
}

static Tensor plainSoftmax(Emitter &emit, const Tensor &scores) {
  auto op = SoftmaxOp::create(emit.b, scores.value, Value());
  emit.softmaxes.push_back(op);
  return emit.withShape(op, scores.shape);
}

static Tensor logSoftmax(Emitter &emit, const Tensor &scores) {
  int64_t last = scores.rank() - 1;
  Tensor top = reduceAxes(emit, scores, last, {Fold::Max});
  Type wide = top.element();
  Tensor shifted = emit.map(wide, {scores, top},
                            [&](Elements x) { return x[0].to(wide) - x[1]; });
  Tensor total =
      reduceAxes(emit, shifted, last,
                 {Fold::Sum, exp, [](Expr sum, Expr) { return log(sum); }});
  return emit.map(scores.element(), {shifted, total}, [&](Elements x) {
    return (x[0] - x[1]).to(scores.element());
  });
}

/// Applies `alongRows` along the node's axis. Before opset 13 that is all
/// the dimensions from the axis on.
template <Tensor (*alongRows)(Emitter &, const Tensor &)>
static Tensors alongAxis(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &input = node.floats(0, 1);
  int64_t axis =
      normalize(node.integer("axis", node.opset < 13 ? 1 : -1), input.rank());
  if (node.opset < 13) {
    Shape shape(ArrayRef(input.shape).take_front(axis));
    shape.push_back(product(ArrayRef(input.shape).drop_front(axis)));
    return {
        emit.reshape(alongRows(emit, emit.reshape(input, shape)), input.shape)};
  }
  Loops order = loopRange(0, input.rank());
  std::swap(order[axis], order.back());
  return {emit.transpose(alongRows(emit, emit.transpose(input, order)), order)};
}

/// `attn.group_norm` over the axes from `first` on.
static Tensor groupNorm(Emitter &emit, Tensor input, int64_t first,
                        int64_t groups, Tensor weight, Tensor bias,
                        double epsilon, bool isRms) {
  weight = emit.within(weight, input.shape);
  if (bias.value)
    bias = emit.within(bias, input.shape);
  input = emit.refresh(input);
  return emit.withShape(GroupNormOp::create(emit.b, input.value, weight.value,
                                            bias.value,
                                            loopRange(first, input.rank()),
                                            groups, APFloat(epsilon), isRms),
                        input.shape);
}

Tensor normalizeRows(Emitter &emit, const Tensor &input, const Tensor &weight,
                     const Tensor &bias, double epsilon, bool isRms) {
  return groupNorm(emit, input, input.rank() - 1, 1, weight, bias, epsilon,
                   isRms);
}

/// The same for the first input, as the node's attributes say.
static Tensor normalizeGroups(const Node &node, int64_t first, int64_t groups,
                              const Tensor &weight, const Tensor &bias,
                              bool isRms) {
  Emitter &emit = node.emit;
  constexpr int64_t kDouble = 11;
  Type result = weight.element();
  Type type = node.integer("stash_type", 1) == kDouble ? emit.b.getF64Type()
              : node[0].element() == result ? result
                                            : widened(node[0].element());
  return emit.convert(groupNorm(emit, emit.convert(node[0], type), first,
                                groups, weight, bias,
                                node.real("epsilon", 1e-5F), isRms),
                      result);
}

static Tensors layerNormalization(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &input = node.floats(0, 1);
  int64_t first = normalize(node.integer("axis", -1), input.rank());
  Tensor result =
      normalizeGroups(node, first, 1, node.floats(1),
                      node.has(2) ? node.floats(2) : Tensor(), /*isRms=*/false);
  if (!node.wants(1) && !node.wants(2))
    return {result};

  Loops axes = loopRange(first, input.rank());
  Tensor mean = reduceAxes(emit, input, axes, {Fold::Sum, nullptr, average});
  Type wide = mean.element();
  Tensor centred = emit.map(wide, {input, mean},
                            [&](Elements x) { return x[0].to(wide) - x[1]; });
  Tensor inverse = emit.map(
      wide, reduceAxes(emit, centred, axes, {Fold::Sum, square, average}),
      [&](Elements x) {
        return 1 / apply<math::SqrtOp>(x[0] + node.real("epsilon", 1e-5F));
      });
  Type stash = node.has("stash_type") ? node.elementType("stash_type")
                                      : emit.b.getF32Type();
  return {result, emit.convert(mean, stash), emit.convert(inverse, stash)};
}

static Tensors rmsNormalization(const Node &node) {
  int64_t first = normalize(node.integer("axis", -1), node.floats(0).rank());
  return {normalizeGroups(node, first, 1, node.floats(1), {}, /*isRms=*/true)};
}

/// An input with one element for each channel, lined up with `[N, C, ...]`.
static Tensor alongChannels(const Node &node, const Tensor &vector) {
  Shape shape(node[0].rank() - 1, 1);
  shape[0] = node[0].shape[1];
  return node.emit.reshape(vector, shape);
}

static Tensors groupNormalization(const Node &node) {
  node.floats(0, 2);
  int64_t groups = node.integer("num_groups");
  if (groups < 1 || groups > kMaxSize)
    refuse("it cannot have {} groups", groups);
  Emitter &emit = node.emit;
  Size width = emit.divide(node[0].shape[1], groups, "the number of channels");
  auto perChannel = [&](size_t input) {
    Tensor vector = node.floats(input, 1);
    // Before opset 21 there is one for each group, but not every exporter knew.
    if (node.opset < 21 &&
        vector.shape[0].asConstant().value_or(groups) == groups)
      vector = emit.expand(emit.reshape(vector, {groups, 1}), {groups, width});
    return alongChannels(node, vector);
  };
  Tensor weight = perChannel(1);
  return {normalizeGroups(node, 1, groups, weight, perChannel(2),
                          /*isRms=*/false)};
}

static Tensors instanceNormalization(const Node &node) {
  node.floats(0, 3);
  Tensor weight = alongChannels(node, node.floats(1, 1));
  return {normalizeGroups(node, 2, 1, weight,
                          alongChannels(node, node.floats(2, 1)),
                          /*isRms=*/false)};
}

static Tensors batchNormalization(const Node &node) {
  if (node.integer("training_mode", 0))
    refuse("only inference is supported; export the model in evaluation mode");
  Tensors inputs = {node.floats(0, 2)};
  for (size_t input : {1, 2, 3, 4})
    inputs.push_back(alongChannels(node, node.floats(input, 1)));
  Type type = inputs[0].element();
  return {node.emit.map(type, inputs, [&](Elements given) {
    Exprs x = llvm::map_to_vector<4>(
        given, [&](Expr element) { return element.to(widened(type)); });
    Expr deviation = apply<math::SqrtOp>(x[4] + node.real("epsilon", 1e-5F));
    return ((x[0] - x[3]) / deviation * x[1] + x[2]).to(type);
  })};
}

static Expr root(Expr sum, Expr) { return apply<math::SqrtOp>(sum); }

static Tensors lpNormalization(const Node &node) {
  const Tensor &input = node.floats(0, 1);
  int64_t order = node.integer("p", 2);
  if (order != 1 && order != 2)
    refuse("'p' must be 1 or 2");
  Tensor norm = reduceAxes(node.emit, input,
                           normalize(node.integer("axis", -1), input.rank()),
                           order == 1 ? Reduction{Fold::Sum, magnitude}
                                      : Reduction{Fold::Sum, square, root});
  return {node.emit.map(input.element(), {input, norm}, [](Elements x) {
    Expr scaled = x[0].to(x[1].type()) / x[1];
    return select(equal(x[1], 0), 0, scaled).to(x[0].type());
  })};
}

ArrayRef<Operator> getReductionOperators() {
  using enum Fold;
  static const Operator operators[] = {
      reduction("ReduceSum", {Sum}),
      reduction("ReduceMean", {Sum, nullptr, average}),
      reduction("ReduceSumSquare", {Sum, square}),
      reduction("ReduceL1", {Sum, magnitude}),
      reduction("ReduceL2", {Sum, square, root}),
      reduction("ReduceProd", {Product}),
      reduction("ReduceMax", {Max}),
      reduction("ReduceMin", {Min}),
      {"ArgMax", 1, [](const Node &node) { return findExtreme(node, Max); },
       "axis keepdims select_last_index"},
      {"ArgMin", 1, [](const Node &node) { return findExtreme(node, Min); },
       "axis keepdims select_last_index"},
      {"CumProd", 2, accumulate<CumProdOp>, "exclusive reverse"},
      {"CumSum", 2, accumulate<CumSumOp>, "exclusive reverse",
       Source::MonotonicInputs},

      {"Softmax", 1, alongAxis<plainSoftmax>, "axis"},
      {"LogSoftmax", 1, alongAxis<logSoftmax>, "axis"},

      {"LayerNormalization", 3, layerNormalization, "axis epsilon stash_type"},
      {"RMSNormalization", 2, rmsNormalization, "axis epsilon stash_type"},
      // ONNX Runtime writes this one in the standard domain.
      {"SimplifiedLayerNormalization", 2, rmsNormalization,
       "axis epsilon stash_type"},
      {"GroupNormalization", 3, groupNormalization,
       "num_groups epsilon stash_type"},
      {"InstanceNormalization", 3, instanceNormalization, "epsilon"},
      {"BatchNormalization", 5, batchNormalization,
       "epsilon momentum training_mode"},
      {"LpNormalization", 1, lpNormalization, "axis p"},
  };
  return operators;
}

} // namespace attn::import
