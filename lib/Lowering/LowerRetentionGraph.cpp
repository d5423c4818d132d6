#include "lib/Lowering/LowerRetentionGraph.h"

#include "lib/Emit/Decay.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

using Elements = ArrayRef<Expr>;

/// The result decides, since an f64 γ is no reason to sum in f64.
static Type getComputeType(Value result) {
  Type element = getElementTypeOrSelf(result);
  return element.isF64() ? element : Float32Type::get(result.getContext());
}

static Indexed emptyLike(Builder &b, Value tensor) {
  return whole(createEmpty(b, tensor.getType(), sizesOf(b, tensor)));
}

/// Zeros, with the dimensions of `model` that lie along `loops`.
static Indexed zerosAlong(Builder &b, Value model, const Loops &loops,
                          Type element) {
  SmallVector<int64_t> shape;
  Exprs sizes;
  for (int64_t loop : loops) {
    shape.push_back(Extent(model, loop).staticSize());
    sizes.push_back(sizeOf(b, {model, loop}));
  }
  Value empty = createEmpty(b, RankedTensorType::get(shape, element), sizes);
  Value zero = constant(b, element, 0);
  return {linalg::FillOp::create(b, zero, empty).getResult(0), loops};
}

static Loops batchOf(Value matrices) {
  return Loops(ArrayRef<int64_t>(loopsOf(matrices)).drop_back(2));
}

/// `matrices`, with its rows and columns along the given loops.
static Indexed along(Value matrices, int64_t rows, int64_t columns) {
  Loops loops = batchOf(matrices);
  loops.append({rows, columns});
  return {matrices, loops};
}

Value lowerRetentionOp(Builder &b, DecayOp op) {
  Type type = getComputeType(op.getResult());
  Exprs sizes = sizesOf(b, op.getInput());
  Expr offset = op.getAlignment() == Alignment::BottomRight
                    ? sizes.back() - sizes.end()[-2]
                    : indexConstant(b, 0);
  return mapTensors(b, {whole(op.getInput()), {op.getGamma(), batchOf(op)}},
                    emptyLike(b, op), [&](Elements x) {
                      Expr query = loopIndex(b, sizes.size() - 2) + offset;
                      Expr age = query - loopIndex(b, sizes.size() - 1);
                      Expr factor = decayFactor(x[1], age, type);
                      Expr score = x[0].to(type) * factor;
                      return select(age >= 0, score, 0).to(x[0].type());
                    });
}

Value lowerRetentionOp(Builder &b, ReadStateOp op) {
  Type type = getComputeType(op.getResult());
  int64_t inner = op.getType().getRank(), row = inner - 2, column = inner - 1;
  Value sums = mapTensors(
      b,
      {along(op.getQuery(), row, inner), along(op.getState(), inner, column)},
      zerosAlong(b, op, loopsOf(op), type), [&](Elements x) {
        Expr query = x[0].to(type);
        return x[2] + query * x[1].to(type);
      });
  return mapTensors(b, {whole(sums), {op.getGamma(), batchOf(op)}},
                    emptyLike(b, op), [&](Elements x) {
                      Expr age = loopIndex(b, row) + 1;
                      Expr read = x[0] * decayFactor(x[1], age, type);
                      return read.to(x[2].type());
                    });
}

Value lowerRetentionOp(Builder &b, UpdateStateOp op) {
  Type type = getComputeType(op.getResult());
  int64_t token = op.getType().getRank(), row = token - 2, column = token - 1;
  Expr tokens = sizeOf(b, {op.getKey(), -2});
  Indexed gamma(op.getGamma(), batchOf(op));
  Value sums =
      mapTensors(b,
                 {along(op.getKey(), token, row),
                  along(op.getValue(), token, column), gamma},
                 zerosAlong(b, op, loopsOf(op), type), [&](Elements x) {
                   Expr age = tokens - loopIndex(b, token) - 1;
                   Expr key = x[0].to(type);
                   key = key * decayFactor(x[2], age, type);
                   return x[3] + key * x[1].to(type);
                 });

  SmallVector<Indexed> inputs = {whole(sums)};
  if (op.getState())
    inputs.append({whole(op.getState()), gamma});
  return mapTensors(b, inputs, emptyLike(b, op), [&](Elements x) {
    Expr sum = x[0];
    if (op.getState()) {
      Expr factor = decayFactor(x[2], tokens, type);
      sum = sum + x[1].to(type) * factor;
    }
    return sum.to(x.back().type());
  });
}

/// `tensor` with dimension `axis` cut into `groups` parts.
static Value splitChannels(Builder &b, Value tensor, int64_t axis,
                           int64_t groups) {
  auto type = cast<RankedTensorType>(tensor.getType());
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), tensor);
  SmallVector<int64_t> shape(type.getShape());
  if (type.isDynamicDim(axis)) {
    sizes[axis] = (sizeOf(b, {tensor, axis}) / groups).value();
  } else {
    shape[axis] /= groups;
    sizes[axis] = b.getIndexAttr(shape[axis]);
  }
  shape.insert(shape.begin() + axis, groups);
  sizes.insert(sizes.begin() + axis, b.getIndexAttr(groups));

  SmallVector<ReassociationIndices> parts;
  for (int64_t i : loopsOf(tensor))
    parts.push_back({i + (i > axis)});
  parts[axis].push_back(axis + 1);
  return tensor::ExpandShapeOp::create(b, type.clone(shape), tensor, parts,
                                       sizes);
}

Value lowerRetentionOp(Builder &b, GroupNormOp op) {
  Type type = getComputeType(op.getResult());
  int64_t channel = op.getAxes().front(), groups = op.getGroups();
  Value split = groups == 1 ? op.getInput()
                            : splitChannels(b, op.getInput(), channel, groups);
  Loops kept = loopsOf(split);
  Expr count = indexConstant(b, 1);
  for (int64_t axis : op.getAxes()) {
    axis += groups != 1 && axis >= channel;
    llvm::erase(kept, axis);
    count = count * sizeOf(b, {split, axis});
  }
  count = count.to(type);

  // Two passes, since E[x²] − E[x]² cancels when the mean is large.
  Indexed sum = zerosAlong(b, split, kept, type);
  if (!op.getRms())
    sum.operand = mapTensors(b, whole(split), sum,
                             [&](Elements x) { return x[1] + x[0].to(type); });
  auto centre = [&](Expr element, Expr total) {
    Expr mean = total / count;
    return element.to(type) - mean;
  };
  Value squares = mapTensors(b, {whole(split), sum},
                             zerosAlong(b, split, kept, type), [&](Elements x) {
                               Expr deviation = centre(x[0], x[1]);
                               return x[2] + deviation * deviation;
                             });

  SmallVector<Indexed> inputs = {whole(op.getInput())};
  for (Value operand : op->getOperands().drop_front())
    inputs.emplace_back(operand, loopsOf(op));
  Expr groupSize = max(sizeOf(b, {op.getInput(), channel}) / groups, 1);
  return mapTensors(b, inputs, emptyLike(b, op), [&](Elements x) {
    SmallVector<Value> group;
    for (int64_t loop : loopsOf(op))
      if (loop == channel && groups != 1)
        group.push_back(loopIndex(b, loop) / groupSize);
      else if (!llvm::is_contained(op.getAxes(), loop))
        group.push_back(loopIndex(b, loop));
    auto ofGroup = [&](Value statistic) {
      return Expr(b, tensor::ExtractOp::create(b, statistic, group));
    };
    Expr variance = ofGroup(squares) / count;
    variance = variance + op.getEpsilon().convertToDouble();
    Expr root(b, math::SqrtOp::create(b, variance.value()));
    Expr result = centre(x[0], ofGroup(sum.operand)) / root;
    if (op.getWeight())
      result = result * x[1].to(type);
    if (op.getBias())
      result = result + x.end()[-2].to(type);
    return result.to(x[0].type());
  });
}

} // namespace attn
