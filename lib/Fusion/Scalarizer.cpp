#include "lib/Fusion/Scalarizer.h"

#include "dialect/Marks.h"
#include "dialect/ScoreRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace attn {

bool hasFilledParts(tensor::ConcatOp op) {
  return llvm::all_of(op.getInputs(), [&](Value part) {
    return shapeOf(part)[op.getDim()] > 0;
  });
}

/// Whether `op` joins tensors that come from coordinates alone, as the two
/// parts of a causal mask with a past do. Each part is evaluated at every
/// point, so none may read a table, which could be empty.
static bool isComputedConcat(Operation *op) {
  if (!isa<tensor::ConcatOp>(op))
    return false;
  SetVector<Value> sources(op->operand_begin(), op->operand_end());
  for (size_t i = 0; i < sources.size(); ++i) {
    Operation *producer = sources[i].getDefiningOp();
    if (isa_and_present<tensor::EmptyOp>(producer))
      continue;
    if (!producer || !isPointwise(producer))
      return false;
    producer->walk([&](Operation *inner) {
      for (Value operand : inner->getOperands())
        if (isa<TensorType>(operand.getType()) && !isa<tensor::DimOp>(inner))
          sources.insert(operand);
    });
  }
  return true;
}

Scalarizer::Scalarizer(Builder &outer, Region &region, Value dots,
                       unsigned rank)
    : outer(outer), b(outer.getLoc(), outer.getContext()),
      block(b.createBlock(&region)), dots(dots) {
  block->addArgument(b.getF32Type(), b.getLoc());
  for (unsigned i = 0; i < rank; ++i)
    coordinates.emplace_back(b,
                             block->addArgument(b.getIndexType(), b.getLoc()));
}

void Scalarizer::yield(Value scores) {
  YieldOp::create(b, elementOf(scores, coordinates).toF32().value());
}

/// The point of `tensor` that broadcasts to `point`.
Exprs Scalarizer::broadcast(Value tensor, Point point) {
  ArrayRef<int64_t> shape = cast<ShapedType>(tensor.getType()).getShape();
  Exprs own;
  for (auto [size, index] : llvm::zip(shape, point.take_back(shape.size())))
    own.push_back(size == 1 ? scalar(b.getIndexAttr(0)) : index);
  return own;
}

Scalarizer::Key Scalarizer::keyOf(Value tensor, Point own) {
  Key key = {tensor.getAsOpaquePointer()};
  for (Expr index : own)
    key.push_back(index.value().getAsOpaquePointer());
  return key;
}

void Scalarizer::bind(Value tensor, Point point, Expr element) {
  known[keyOf(tensor, broadcast(tensor, point))] =
      element.to(getElementTypeOrSelf(tensor));
}

Expr Scalarizer::elementOf(Value tensor, Point point) {
  Exprs own = broadcast(tensor, point);
  Key key = keyOf(tensor, own);
  if (auto found = known.find(key); found != known.end())
    return found->second;

  if (tensor == dots && own.size() <= coordinates.size() &&
      unwrap(own) == unwrap(broadcast(dots, coordinates)))
    return Expr(b, block->getArgument(0)).to(getElementTypeOrSelf(dots));
  Operation *op = tensor.getDefiningOp();
  if (std::optional<Expr> given =
          op && supplies ? supplies(op, own) : std::nullopt)
    return known[key] = *given;
  bool isInlined = op &&
                   (isPointwise(op) || isComputedConcat(op) ||
                    (isa<tensor::ConcatOp>(op) && isOpen(tensor))) &&
                   (!inlines || inlines(op));
  return known[key] = isInlined ? compute(op, own) : readView(tensor, own);
}

Expr Scalarizer::compute(Operation *op, Point point) {
  return TypeSwitch<Operation *, Expr>(op)
      .Case([&](Pointwise own) { return computePointwise(own, point); })
      .Case(
          [&](linalg::LinalgOp linalg) { return computeLinalg(linalg, point); })
      .Case([&](tensor::GenerateOp generate) {
        IRMapping values;
        values.map(generate.getBody().getArguments(), unwrap(point));
        return inlineBody(generate.getBody().front(), values, point).front();
      })
      .Case([&](arith::ConstantOp constant) {
        auto splat = cast<SplatElementsAttr>(constant.getValue());
        return scalar(splat.getSplatValue<Attribute>());
      })
      .Case([&](tensor::SplatOp splat) { return scalar(splat.getInput()); })
      .Case<tensor::CastOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp,
            tensor::ExtractSliceOp>(
          [&](auto) { return computeView(op, point); })
      .Case(
          [&](tensor::ConcatOp concat) { return computeConcat(concat, point); })
      .Default([&](Operation *) { return computeElementwise(op, point); });
}

Expr Scalarizer::computePointwise(Pointwise op, Point point) {
  Exprs operands;
  for (auto [i, operand] : llvm::enumerate(op->getOperands()))
    operands.push_back(
        isa<TensorType>(operand.getType())
            ? elementOf(operand, point.drop_back(op.getSkippedDimensions(i)))
            : scalar(operand));
  auto hoist = [&](function_ref<Expr(Builder &)> compute) {
    return scalar(compute(outer).value());
  };
  return {b, op.computeElement(
                 {operands, op.needsCoordinates() ? point : Point(), hoist})};
}

Expr Scalarizer::computeElementwise(Operation *op, Point point) {
  SmallVector<Value> operands;
  for (Value operand : op->getOperands())
    operands.push_back(isa<TensorType>(operand.getType())
                           ? elementOf(operand, point)
                           : scalar(operand));
  Type element = getElementTypeOrSelf(op->getResult(0));
  Expr result(b, clone(b, op, element, operands)->getResult(0));
  if (watches)
    watches(op, {}, wrap(b, operands), result);
  return result;
}

Expr Scalarizer::computeLinalg(linalg::LinalgOp op, Point point) {
  AffineMap toLoops = inversePermutation(op.getIndexingMapsArray().back());
  Exprs loops;
  for (unsigned loop = 0; loop < toLoops.getNumResults(); ++loop)
    loops.push_back(point[toLoops.getDimPosition(loop)]);
  IRMapping values;
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs()) {
    BlockArgument argument = op.getMatchingBlockArgument(operand);
    if (argument.use_empty())
      continue;
    Exprs own;
    for (AffineExpr index : op.getMatchingIndexingMap(operand).getResults())
      own.emplace_back(
          b, affine::expandAffineExpr(b, b.getLoc(), index, unwrap(loops), {}));
    Expr element = op.isScalar(operand) ? scalar(operand->get())
                                        : elementOf(operand->get(), own);
    values.map(argument, element.value());
  }
  return inlineBody(*op.getBlock(), values, loops).front();
}

Expr Scalarizer::size(Value tensor, int64_t dimension) {
  return scalar(sizeOf(outer, {tensor, dimension}).value());
}

Expr Scalarizer::computeView(Operation *op, Point point) {
  Value viewed = getViewed(op);
  auto slice = dyn_cast<tensor::ExtractSliceOp>(op);
  if (auto stretch = slice ? Stretch::match(slice) : std::nullopt) {
    Exprs source(point);
    Expr index = point[stretch->axis];
    Expr product(b, arith::MulIOp::create(b, index, scalar(stretch->step)));
    stretched.try_emplace(product, *stretch, index);
    source[stretch->axis] = product;
    return elementOf(viewed, source);
  }
  Exprs source = *findSourcePoint<Expr>(
      op, point, [&](OpFoldResult number) { return scalar(number).toIndex(); },
      [&](Expr &position, Extent last) {
        Expr length = size(last.tensor, last.dimension);
        Expr part = position % length;
        position = position / length;
        return part;
      });
  return slice ? elementOfPart(viewed, source) : elementOf(viewed, source);
}

Expr Scalarizer::computeConcat(tensor::ConcatOp op, Point point) {
  Exprs source(point);
  Expr &position = source[op.getDim()];
  Expr element = elementOfPart(op.getInputs().front(), source);
  for (auto [before, part] :
       llvm::zip(op.getInputs(), op.getInputs().drop_front())) {
    position = position - size(before, op.getDim());
    Expr hasBegun = position >= 0;
    element = select(hasBegun, elementOfPart(part, source), element);
  }
  return element;
}

Expr Scalarizer::elementOfPart(Value tensor, Point point) {
  llvm::SaveAndRestore guard(inPart, true);
  return elementOf(tensor, point);
}

/// A table that is computed, and may be as large as the scores, is not built.
Expr Scalarizer::gather(Value table, Point point, bool isGuarded) {
  Operation *op = table.getDefiningOp();
  bool isLarge = op && isPointwise(op) &&
                 cast<ShapedType>(table.getType()).getNumDynamicDims() > 1;
  if (!isLarge && !isOpen(table))
    return read(table, point);
  Exprs clamped;
  for (auto [i, index] : llvm::enumerate(point))
    clamped.push_back(isGuarded && isOpen(table)
                          ? index
                          : clamp(index, 0, size(table, i) - 1));
  return elementOfPart(table, clamped);
}

Exprs Scalarizer::inlineBody(Block &body, IRMapping &values, Point point) {
  auto inside = [&](Value value) {
    return values.contains(value) ? Expr(b, values.lookup(value))
                                  : scalar(value);
  };
  for (Operation &op : body.without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(op)) {
      values.map(index.getResult(), point[index.getDim()].value());
    } else if (auto dim = dyn_cast<tensor::DimOp>(op)) {
      values.map(dim.getResult(),
                 size(dim.getSource(), *dim.getConstantIndex()).value());
    } else if (isa<tensor::ExtractOp, ReadOp>(op)) {
      Exprs indices;
      for (Value index : op.getOperands().drop_front())
        indices.push_back(inside(index).toIndex());
      Value table = values.lookupOrDefault(op.getOperand(0));
      values.map(op.getResult(0), inlineRead(&op, table, indices).value());
    } else {
      for (Value operand : op.getOperands())
        values.map(operand, inside(operand).value());
      Operation *copy = b.clone(op, values);
      if (watches)
        watches(&op, {}, wrap(b, copy->getOperands()), {b, copy->getResult(0)});
    }
  }
  return llvm::map_to_vector<4>(body.getTerminator()->getOperands(), inside);
}

Expr Scalarizer::inlineRead(Operation *op, Value table, Point point) {
  Expr element = gather(table, point, op->hasAttr(kGuardedAttr));
  if (auto read = element.value().getDefiningOp<ReadOp>();
      read && op->hasAttr(kClampAttr))
    read->setAttr(kClampAttr, b.getUnitAttr());
  if (watches)
    watches(op, table, point, element);
  return element;
}

Exprs Scalarizer::inlineRegion(Region &region, ArrayRef<Expr> floats,
                               ValueRange outside) {
  SmallVector<Value> arguments = unwrap(floats);
  llvm::append_range(arguments, coordinates);
  for (Value value : outside)
    arguments.push_back(isa<ShapedType>(value.getType()) ? value
                                                         : scalar(value));
  IRMapping values;
  values.map(region.getArguments(), arguments);
  return inlineBody(region.front(), values, coordinates);
}

Value Scalarizer::getCapture(Value argument) const {
  return captures[cast<BlockArgument>(argument).getArgNumber() - 1 -
                  coordinates.size()];
}

Expr Scalarizer::scalar(OpFoldResult outside) {
  auto value = dyn_cast<Value>(outside);
  auto number = dyn_cast<Attribute>(outside);
  if (number || matchPattern(value, m_Constant(&number))) {
    // Elements are known by the values of their indices, so each is made once.
    Expr &made = constants[number];
    if (!made.value())
      made = {b, arith::ConstantOp::create(b, cast<TypedAttr>(number))};
    return made;
  }
  // Host code cannot read a tensor that lives on a GPU.
  if (auto extract = value.getDefiningOp<tensor::ExtractOp>())
    return read(extract.getTensor(),
                llvm::map_to_vector<4>(extract.getIndices(), [&](Value index) {
                  return scalar(index);
                }));
  return {b, capture(value)};
}

Expr Scalarizer::read(Value tensor, Point point) {
  return {b, ReadOp::create(b, capture(tensor), unwrap(point))};
}

/// Stretches the table rather than the index, which back ends then see to be a
/// plain coordinate.
Expr Scalarizer::readView(Value tensor, Exprs point) {
  for (auto [i, index] : llvm::enumerate(point))
    while (stretched.contains(index)) {
      auto [stretch, before] = stretched.at(index);
      tensor = stretch.apply(outer, tensor, static_cast<int64_t>(i));
      index = before;
    }
  return read(tensor, point);
}

Value Scalarizer::capture(Value outside) {
  if (!captures.insert(outside))
    return block->getArgument(
        1 + coordinates.size() +
        (llvm::find(captures, outside) - captures.begin()));
  return block->addArgument(typeInRegion(outside), outside.getLoc());
}

} // namespace attn
