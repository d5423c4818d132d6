// Retention's graph ops. The labels are Spec.md's.

#include "dialect/Decay.h"
#include "dialect/Pointwise.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// Constraint C2 of attn.decay, which the ops on states share.
static LogicalResult stateGamma(Decaying op, Value matrices,
                                ShapeFacts &facts) {
  if (facts.broadcasts(op.getGamma(), matrices, 2))
    return success();
  return op.emitOpError() << "cannot broadcast gamma's "
                          << toString(shapeOf(op.getGamma()))
                          << " to the batch of " << toString(shapeOf(matrices));
}

/// Constraint C3 of attn.decay.
LogicalResult verifyConstantGamma(Operation *op) {
  Attribute constant;
  SmallVector<APFloat> numbers;
  matchPattern(cast<Decaying>(op).getGamma(), m_Constant(&constant));
  if (auto scalar = dyn_cast_if_present<FloatAttr>(constant))
    numbers.push_back(scalar.getValue());
  else if (auto splat = dyn_cast_if_present<SplatElementsAttr>(constant))
    numbers.push_back(splat.getSplatValue<APFloat>());
  else if (auto dense = dyn_cast_if_present<DenseFPElementsAttr>(constant))
    llvm::append_range(numbers, dense);
  for (const APFloat &number : numbers)
    if (double x = FloatAttr::getValueAsDouble(number); !(x > 0 && x <= 1)) {
      SmallString<16> text;
      number.toString(text);
      return op->emitOpError() << "needs gamma in (0, 1], not " << text;
    }
  return success();
}

/// The result decides, since an f64 γ is no reason to sum in f64.
static Type getSumType(Value result) {
  Type element = getElementTypeOrSelf(result);
  return element.isF64() ? element : Float32Type::get(result.getContext());
}

static Loops batchLoopsOf(Value matrices) {
  return Loops(batchOf(loopsOf(matrices)));
}

/// `matrices`, with its rows and columns along the given loops.
static Indexed along(Value matrices, int64_t rows, int64_t columns) {
  Loops loops = batchLoopsOf(matrices);
  loops.append({rows, columns});
  return {matrices, loops};
}

//===----------------------------------------------------------------------===//
// attn.decay
//===----------------------------------------------------------------------===//

LogicalResult DecayOp::stateShapes(ShapeFacts &facts) {
  // C1
  if (rankOf(getInput()) < 2)
    return emitOpError() << "needs queries and keys, not "
                         << toString(shapeOf(getInput()));
  if (failed(stateGamma(*this, getInput(), facts))) // C2
    return failure();
  return facts.give(formulasOf(getInput()));
}

Value DecayOp::computeElement(const ElementInputs &inputs) {
  Expr age = inputs.getQuery() - inputs.getKey();
  if (getAlignment() == Alignment::BottomRight)
    age = age + inputs.countKeysBeforeQueries(getInput());
  Expr wide = inputs.getWideInput();
  Expr decayed = wide * decayFactor(inputs.operands[1], age, wide.type());
  return select(age >= 0, decayed, 0).to(getType().getElementType());
}

//===----------------------------------------------------------------------===//
// attn.read_state
//===----------------------------------------------------------------------===//

LogicalResult ReadStateOp::stateShapes(ShapeFacts &facts) {
  Value query = getQuery(), state = getState();
  auto refuse = [&] {
    return emitOpError() << "needs Q of [batch, n, dk] and a state of "
                            "[batch, dk, dv], not "
                         << toString(shapeOf(query)) << " and "
                         << toString(shapeOf(state));
  };
  // C1
  int64_t rank = rankOf(query);
  if (rank < 2 || rankOf(state) != rank)
    return refuse();
  if (failed(stateGamma(*this, query, facts))) // C2
    return failure();
  // C1
  if (!facts.equal({query, kColumns}, {state, kRows}) ||
      !facts.equalLeading(query, state, rank - 2))
    return refuse();
  // C3
  SizeFormulas sizes = formulasOf(query, 1);
  sizes.emplace_back(Extent(state, kColumns));
  return facts.give(sizes);
}

SmallVector<Value> ReadStateOp::decompose(Builder &b) {
  Type type = getSumType(getResult());
  int64_t inner = getType().getRank(), row = inner - 2, column = inner - 1;
  Value sums = mapTensors(
      b, {along(getQuery(), row, inner), along(getState(), inner, column)},
      fillAlong(b, getResult(), loopsOf(getResult()), type, 0),
      [&](Elements x) {
        Expr query = x[0].to(type);
        return x[2] + query * x[1].to(type);
      });
  return {mapTensors(b, {whole(sums), {getGamma(), batchLoopsOf(getResult())}},
                     whole(createEmptyLike(b, getResult())), [&](Elements x) {
                       Expr age = loopIndex(b, row) + 1;
                       Expr read = x[0] * decayFactor(x[1], age, type);
                       return read.to(x[2].type());
                     })};
}

//===----------------------------------------------------------------------===//
// attn.update_state
//===----------------------------------------------------------------------===//

LogicalResult UpdateStateOp::stateShapes(ShapeFacts &facts) {
  Value key = getKey(), value = getValue(), state = getState();
  auto refuse = [&] {
    return emitOpError() << "needs K of [batch, n, dk] and V of "
                            "[batch, n, dv], not "
                         << toString(shapeOf(key)) << " and "
                         << toString(shapeOf(value));
  };
  // C1
  int64_t rank = rankOf(key);
  if (rank < 2 || rankOf(value) != rank)
    return refuse();
  if (failed(stateGamma(*this, key, facts))) // C2
    return failure();
  // C1
  if (!facts.equalLeading(key, value, rank - 1))
    return refuse();
  // C3
  SizeFormulas sizes = formulasOf(key, 2);
  sizes.append({Extent(key, kColumns), Extent(value, kColumns)});
  auto fits = [&](int64_t i) { return facts.unify(sizes[i], {state, i}); };
  if (state && (rankOf(state) != rank || !llvm::all_of(llvm::seq(rank), fits)))
    return emitOpError() << "needs a state of "
                         << toString(getStaticShape(sizes)) << ", not "
                         << toString(shapeOf(state));
  return facts.give(sizes);
}

SmallVector<Value> UpdateStateOp::decompose(Builder &b) {
  Type type = getSumType(getResult());
  int64_t token = getType().getRank(), row = token - 2, column = token - 1;
  Expr tokens = sizeOf(b, {getKey(), kRows});
  Indexed gamma(getGamma(), batchLoopsOf(getResult()));
  Value sums = mapTensors(
      b, {along(getKey(), token, row), along(getValue(), token, column), gamma},
      fillAlong(b, getResult(), loopsOf(getResult()), type, 0),
      [&](Elements x) {
        Expr age = tokens - loopIndex(b, token) - 1;
        Expr key = x[0].to(type);
        key = key * decayFactor(x[2], age, type);
        return x[3] + key * x[1].to(type);
      });

  SmallVector<Indexed> inputs = {whole(sums)};
  if (getState())
    inputs.append({whole(getState()), gamma});
  return {mapTensors(b, inputs, whole(createEmptyLike(b, getResult())),
                     [&](Elements x) {
                       Expr sum = x[0];
                       if (getState()) {
                         Expr factor = decayFactor(x[2], tokens, type);
                         sum = sum + x[1].to(type) * factor;
                       }
                       return sum.to(x.back().type());
                     })};
}

//===----------------------------------------------------------------------===//
// attn.group_norm
//===----------------------------------------------------------------------===//

LogicalResult GroupNormOp::stateShapes(ShapeFacts &facts) {
  Shape input = shapeOf(getInput());
  llvm::SmallDenseSet<int64_t> seen;
  // C1
  if (getAxes().empty() || llvm::any_of(getAxes(), [&](int64_t axis) {
        return axis < 0 || axis >= std::ssize(input) ||
               !seen.insert(axis).second;
      }))
    return emitOpError() << "needs one or more distinct axes of "
                         << toString(input) << ", counted from 0";
  // C2
  int64_t groups = getGroupsAttr().getInt();
  if (!facts.splits({getInput(), getAxes().front()}, groups, "groups"))
    return emitOpError() << "cannot divide the channels (dimension "
                         << getAxes().front() << " of " << toString(input)
                         << ") into " << groups << " groups";
  // C3
  for (auto [operand, name] :
       {std::pair(getWeight(), "weight"), {getBias(), "bias"}})
    if (operand && !facts.broadcasts(operand, getInput()))
      return emitOpError() << "cannot broadcast the " << name << "'s "
                           << toString(shapeOf(operand)) << " to "
                           << toString(input);
  return facts.give(formulasOf(getInput()));
}

LogicalResult GroupNormOp::verify() {
  // C4
  if (!getEpsilon().isFinite() || getEpsilon().isNegative())
    return emitOpError("needs a finite epsilon that is not negative");
  return success();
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

SmallVector<Value> GroupNormOp::decompose(Builder &b) {
  Type type = getSumType(getResult());
  int64_t channel = getAxes().front(), groups = getGroups();
  Value split =
      groups == 1 ? getInput() : splitChannels(b, getInput(), channel, groups);
  Loops kept = loopsOf(split);
  Expr count = indexConstant(b, 1);
  for (int64_t axis : getAxes()) {
    axis += groups != 1 && axis >= channel;
    llvm::erase(kept, axis);
    count = count * sizeOf(b, {split, axis});
  }
  count = count.to(type);

  // Two passes, since E[x²] − E[x]² cancels when the mean is large.
  Indexed sum = fillAlong(b, split, kept, type, 0);
  if (!getRms())
    sum.operand = mapTensors(b, whole(split), sum,
                             [&](Elements x) { return x[1] + x[0].to(type); });
  auto centre = [&](Expr element, Expr total) {
    Expr mean = total / count;
    return element.to(type) - mean;
  };
  Value squares =
      mapTensors(b, {whole(split), sum}, fillAlong(b, split, kept, type, 0),
                 [&](Elements x) {
                   Expr deviation = centre(x[0], x[1]);
                   return x[2] + deviation * deviation;
                 });

  SmallVector<Indexed> inputs = {whole(getInput())};
  for (Value operand : (*this)->getOperands().drop_front())
    inputs.emplace_back(operand, loopsOf(getResult()));
  Expr groupSize = max(sizeOf(b, {getInput(), channel}) / groups, 1);
  return {mapTensors(
      b, inputs, whole(createEmptyLike(b, getResult())), [&](Elements x) {
        Exprs group;
        for (int64_t loop : loopsOf(getResult()))
          if (loop == channel && groups != 1)
            group.push_back(loopIndex(b, loop) / groupSize);
          else if (!llvm::is_contained(getAxes(), loop))
            group.push_back(loopIndex(b, loop));
        Expr variance = extract(b, squares, group) / count;
        Expr root = sqrt(variance + getEpsilon().convertToDouble());
        Expr result = centre(x[0], extract(b, sum.operand, group)) / root;
        if (getWeight())
          result = result * x[1].to(type);
        if (getBias())
          result = result + x.drop_back().back().to(type);
        return result.to(x[0].type());
      })};
}

} // namespace attn
