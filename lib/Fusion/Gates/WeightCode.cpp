#include "lib/Fusion/Gates/WeightCode.h"

#include "dialect/CumulativeOps.h"
#include "dialect/MapTensors.h"
#include "dialect/Marks.h"
#include "dialect/Shapes.h"
#include "lib/Analysis/Reach.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

/// A gate is never further than this from the scores.
static constexpr size_t kMaxGateOps = 128;
static constexpr uint64_t kTotalBit = 1;

bool comesFromTotal(Value tensor) {
  return llvm::any_of(findAbove(tensor, isPointwise, kMaxGateOps),
                      isCumulative);
}

/// Whether `tensor` is a formula of its coordinates and of scalars.
static bool isFormula(Value tensor) {
  auto readsData = [](Operation *op) {
    return isa<tensor::EmptyOp>(op)
               ? false
               : !isPointwise(op) ||
                     llvm::any_of(op->getOperands(), [](Value operand) {
                       return isa<BlockArgument>(operand) &&
                              isa<TensorType>(operand.getType());
                     });
  };
  return llvm::none_of(findAbove(tensor, isPointwise, kMaxGateOps), readsData);
}

/// Whether going through `op` spares a copy of Q, K or V: it scales by a
/// number, or moves whole dimensions.
static bool isFree(Operation *op) {
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return isOfUnits(expand, expand.getReassociationIndices());
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return generic.getNumDpsInputs() == 1 &&
           llvm::all_of(*generic.getBody(),
                        llvm::IsaPred<arith::ConstantOp, arith::MulFOp,
                                      arith::DivFOp, linalg::YieldOp>);
  return isa<ScaleOp, linalg::TransposeOp>(op);
}

//===----------------------------------------------------------------------===//
// From tensors to scalars
//===----------------------------------------------------------------------===//

WeightCode::WeightCode(Builder &outer, MatmulOp product)
    : code(outer, region, /*dots=*/Value(), rankOf(product) + 2), outer(outer) {
  Point all = code.getCoordinates(), own = all.take_back(4);
  for (auto [i, coordinate] : llvm::enumerate(all))
    traits[coordinate] = kTotalBit << (i + 1);
  batch.assign(all.drop_back(4));
  std::tie(query, key, channel, column) =
      std::tie(own[0], own[1], own[2], own[3]);
  for (auto [i, coordinate] : llvm::enumerate(batch))
    extents.try_emplace(coordinate, product.getSourceOf(i));
  extents.try_emplace(query, product.getLhs(), kRows);
  extents.try_emplace(key, product.getLhs(), kColumns);
  extents.try_emplace(column, product.getRhs(),
                      product.getTransposeRhs() ? kRows : kColumns);

  code.supplies = [this](Operation *op, Point at) { return supply(op, at); };
  Exprs point = batch;
  point.append({query, key});
  weight = code.elementOf(product.getLhs(), point);
  point.back() = column;
  value = elementOfRhs(product, point, key);
}

uint64_t WeightCode::getTraits(Value scalar) {
  if (auto found = traits.find(scalar); found != traits.end())
    return found->second;
  uint64_t own = findCumulative(scalar) ? kTotalBit : 0;
  if (Operation *op = scalar.getDefiningOp())
    for (Value operand : op->getOperands())
      own |= getTraits(operand);
  return traits[scalar] = own;
}

bool WeightCode::usesTotal(Value scalar) {
  return (getTraits(scalar) & kTotalBit) != 0;
}

Operation *WeightCode::findCumulative(Value scalar) {
  auto read = scalar.getDefiningOp<ReadOp>();
  Operation *op =
      read ? code.getCapture(read.getTable()).getDefiningOp() : nullptr;
  return isCumulative(op) ? op : nullptr;
}

/// `x`, if a choice takes it only above a number, as a softplus does.
static Span narrowChoice(arith::SelectOp choice, Span x) {
  auto test = choice.getCondition().getDefiningOp<arith::CmpFOp>();
  if (test && test.getLhs() == choice.getTrueValue() &&
      test.getPredicate() == arith::CmpFPredicate::OGT)
    x.low = std::max(x.low, asNumber(test.getRhs()).value_or(x.low));
  return x;
}

Span WeightCode::spanOfTensor(Value tensor) {
  Region own;
  Scalarizer elements(outer, own, /*dots=*/Value(), rankOf(tensor));
  Value element = elements.elementOf(tensor, elements.getCoordinates());
  DenseMap<Value, Span> spans;
  auto spanOf = [&](Value x) { return spans.lookup_or(x, unknownSpan(x)); };
  for (Operation &op : own.front()) {
    auto operands = llvm::map_to_vector(op.getOperands(), spanOf);
    if (auto choice = dyn_cast<arith::SelectOp>(op))
      operands[1] = narrowChoice(choice, operands[1]);
    if (op.getNumResults() == 1)
      spans[op.getResult(0)] = evaluateOnSpans(&op, operands);
  }
  return spanOf(element);
}

/// What the element of `op` at `point` takes from a row of its right side.
Expr WeightCode::elementOfRhs(MatmulOp op, Point point, Expr row) {
  Exprs at(point);
  atRows(at) = row;
  if (op.getTransposeRhs())
    std::swap(atRows(at), atColumns(at));
  if (op.getGrouped()) {
    auto countHeads = [&](Value x) { return code.size(x, rankOf(x) - 3); };
    Expr heads = countHeads(op.getLhs());
    Expr &head = *(at.end() - 3);
    bool isPlain = !batch.empty() && head.value() == batch.back().value();
    head = head / max(heads / max(countHeads(op.getRhs()), 1), 1);
    if (isPlain)
      sharedHeads.push_back(head);
  }
  return code.elementOf(op.getRhs(), at);
}

/// The term at `channel` of a product or a sum, times `sum`.
std::optional<Expr> WeightCode::openSum(Operation *op, Point point) {
  auto product = dyn_cast<MatmulOp>(op);
  std::optional<Fold> fold = Fold::match(op);
  if (fold) {
    auto start = fold->op.getDpsInits()[0].getDefiningOp<linalg::FillOp>();
    if (!isa<arith::AddFOp>(fold->combiner) || !start ||
        fold->op.getNumReductionLoops() != 1 || asNumber(start.value()) != 0.0)
      return std::nullopt;
  } else if (!product) {
    return std::nullopt;
  }
  Builder &b = query.builder();
  Type type = getElementTypeOrSelf(op->getResult(0));
  sum = UnrealizedConversionCastOp::create(b, type, unwrap({query, key}))
            .getResult(0);
  Exprs at(point);
  if (product) {
    extents.try_emplace(channel, product.getLhs(), kColumns);
    at.back() = channel;
    Expr term = code.elementOf(product.getLhs(), at).to(type);
    term = term * elementOfRhs(product, point, channel).to(type);
    return term * Expr(b, sum);
  }
  SmallVector<unsigned> reduced;
  fold->op.getReductionDims(reduced);
  Fold::Axes axes(fold->op.getIndexingMapsArray().back().getResults());
  axes.push_back(outer.getAffineDimExpr(reduced.front()));
  Value terms = fold->createTerms(outer, axes);
  extents.try_emplace(channel, terms, kColumns);
  at.push_back(channel);
  return code.elementOf(terms, at) * Expr(b, sum);
}

std::optional<Expr> WeightCode::supply(Operation *op, Point point) {
  auto runsAlong = [&](Expr token) {
    return llvm::any_of(point, [&](Expr index) { return uses(index, token); });
  };
  bool isMatrix = runsAlong(query) && runsAlong(key);
  // The scalarizer would read a stretched view of it.
  if (isCumulative(op))
    return code.read(op->getResult(0), point);
  // An outer product is no sum.
  if (auto product = dyn_cast<MatmulOp>(op);
      product && isMatrix && atColumns(shapeOf(product.getLhs())) == 1) {
    Type type = getElementTypeOrSelf(product);
    Expr left = code.elementOf(product.getLhs(), point).to(type);
    return left * elementOfRhs(product, point, channel).to(type);
  }
  if (!isPointwise(op))
    return isMatrix && !sum ? openSum(op, point) : std::nullopt;
  Value tensor = op->getResult(0);
  // Behind a slice of tokens, equal coordinates would not mean equal sizes.
  std::optional<Stretch> stretch = Stretch::match(op);
  bool isPart = isa<tensor::ExtractSliceOp>(op) &&
                (!stretch || usesTokens(point[stretch->axis]));
  if (isFormula(tensor) ||
      (!isPart && (isMatrix || isFree(op) || comesFromTotal(tensor))))
    return std::nullopt;
  return code.read(tensor, point);
}

//===----------------------------------------------------------------------===//
// From scalars to tensors
//===----------------------------------------------------------------------===//

/// A transpose of the tensor that `scalar` reads, if that has the right sizes.
Value WeightCode::findStored(Value scalar, Point axes, bool isWhole) {
  auto read = scalar.getDefiningOp<ReadOp>();
  if (!read || read.getIndices().size() != axes.size())
    return {};
  Value table = code.getCapture(read.getTable());
  SmallVector<Value> indices(read.getIndices());
  for (auto [index, size] : llvm::zip_equal(indices, shapeOf(table)))
    if (size == 1)
      index = nullptr;
    else if (!isWhole && llvm::is_contained(sharedHeads, index))
      index = batch.back();
  SmallVector<int64_t> order;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    auto extent = extents.find(axis);
    bool mayBeUnit = (!isWhole && i < batch.size()) ||
                     extent == extents.end() ||
                     extent->second.staticSize() == 1;
    Value *place = llvm::find(indices, axis.value());
    if (place == indices.end() && mayBeUnit)
      place = llvm::find(indices, Value());
    if (place == indices.end())
      return {};
    order.push_back(place - indices.begin());
    *place = table; // Taken.
  }
  return transpose(outer, table, order);
}

Value WeightCode::compute(Expr scalar, Point axes, bool isWhole) {
  SmallVector<OpFoldResult> sizes;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    auto extent = extents.find(axis);
    bool isLong = extent != extents.end() &&
                  (isWhole || i >= batch.size() || uses(scalar, axis));
    sizes.push_back(isLong ? getAsOpFoldResult(sizeOf(outer, extent->second))
                           : outer.getIndexAttr(1));
  }

  // What is read at plain coordinates becomes an operand.
  SmallVector<Value> coordinates = unwrap(axes), reads;
  SmallVector<Indexed> inputs;
  SetVector<Value> needed;
  needed.insert(scalar);
  for (size_t i = 0; i < needed.size(); ++i) {
    Operation *op = needed[i].getDefiningOp();
    auto read = dyn_cast_if_present<ReadOp>(op);
    Value table = read ? code.getCapture(read.getTable()) : Value();
    Loops loops;
    for (int64_t axis : llvm::seq(read ? rankOf(table) : 0))
      if (Value *at = llvm::find(coordinates, read.getIndices()[axis]);
          at != coordinates.end())
        loops.push_back(at - coordinates.begin());
      else if (shapeOf(table)[axis] == 1)
        loops.push_back(std::ssize(batch));
    if (read && std::ssize(loops) == rankOf(table)) {
      inputs.emplace_back(table, loops);
      reads.push_back(read);
    } else if (op) {
      needed.insert_range(op->getOperands());
    }
  }

  Value empty = tensor::EmptyOp::create(outer, sizes, scalar.type());
  return mapTensors(outer, inputs, whole(empty), [&](Elements x) {
    IRMapping values;
    values.map(reads, unwrap(x.drop_back()));
    for (Value argument : region.getArguments())
      if (Value *at = llvm::find(coordinates, argument);
          at != coordinates.end() && needed.contains(argument))
        values.map(argument,
                   loopIndex(outer, at - coordinates.begin()).value());
      else if (needed.contains(argument))
        values.map(argument, code.getCapture(argument));
    for (Operation &op : region.front()) {
      if (!needed.contains(op.getResult(0)) || values.contains(op.getResult(0)))
        continue;
      if (!isa<ReadOp>(op)) {
        outer.clone(op, values);
        continue;
      }
      auto operands = llvm::map_to_vector(
          op.getOperands(), [&](Value own) { return values.lookup(own); });
      auto element = tensor::ExtractOp::create(outer, operands[0],
                                               ArrayRef(operands).drop_front());
      element->setAttr(kClampAttr, outer.getUnitAttr());
      values.map(op.getResult(0), element.getResult());
    }
    return Expr(outer, values.lookup(scalar.value()));
  });
}

Value WeightCode::createTensor(Expr scalar, Expr token,
                               std::optional<Expr> last, bool isWhole) {
  Exprs axes = batch;
  axes.push_back(token);
  if (last)
    axes.push_back(*last);
  Value stored = findStored(skipConversions(scalar), axes, isWhole);
  return stored && !getElementTypeOrSelf(stored).isF64()
             ? stored
             : compute(scalar.toF32(), axes, isWhole);
}

Value WeightCode::createGate(Expr scalar, Expr token) {
  // The region's own first argument is no coordinate, and so is 1 long.
  return createTensor(scalar, token,
                      uses(scalar, channel) ? channel : code.getArgument());
}

} // namespace attn
