// Between the two products of an attention a graph may transpose the scores, or
// reshape them to a grid and back. Here each op on that way is written again
// with the dimensions of the weights, [batch…, query, key], so that the views
// fall on the other operands and on Q and K.

#include "dialect/GradientOps.h"
#include "lib/Analysis/Reach.h"
#include "lib/Frontend/Raise/Factors.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Frontend/Raise/Scores.h"
#include "mlir/Analysis/TopologicalSortUtils.h"

using namespace mlir;

namespace attn {
namespace {

using Part = ViewWalker::Part;
using Parts = ViewWalker::Parts;
/// What each dimension of a tensor joins, without the axes of size 1.
using Place = SmallVector<Parts, 4>;

/// The axes of its walkers, and the loops of its elements, are the dimensions
/// of the weights.
class Straightener {
public:
  Straightener(Value weights, bool isSoftmax, FunctionSizes &sizes)
      : b(weights.getLoc(), weights.getContext()), sizes(sizes),
        weights(Element::of(weights)), start(weights, &sizes),
        key(std::ssize(shapeOf(weights)) - 1), isSoftmax(isSoftmax) {}

  void straighten(MatmulOp product);

private:
  struct Visit {
    ViewWalker at;
    std::optional<Element> result;
  };

  Place placeOf(const ViewWalker &at) const;
  Loops layOut(const Place &place) const;
  bool isStraight(Value tensor, const Place &place) const;
  Expr emit(const Size &size);
  Expr lengthOf(const Part &part);
  Expr positionIn(const Parts &joined);
  std::optional<Element> alongLoops(Value tensor, const Place &place);

  std::optional<Element> rebuild(const ViewWalker &at);
  std::optional<Element> rebuild(const ViewWalker &at, Operation *op);
  std::optional<Element> rebuildProduct(MatmulOp op, const Place &place);
  std::optional<Element> rebuildAligned(Operation *op, const Place &place,
                                        ArrayRef<Element> operands);
  std::optional<Element> rebuildGeneric(linalg::GenericOp op,
                                        const Place &place,
                                        ArrayRef<Element> operands);
  void rebuildReductions();

  Builder b;
  FunctionSizes &sizes;
  Element weights;
  ViewWalker start;
  int64_t key;
  bool isSoftmax;
  size_t depth = 0;
  std::vector<Visit> visits;
};

} // namespace

//===----------------------------------------------------------------------===//
// Places
//===----------------------------------------------------------------------===//

Place Straightener::placeOf(const ViewWalker &at) const {
  Place place(at.getParts());
  for (Parts &joined : place)
    llvm::erase_if(joined, [&](const Part &part) {
      return !weights.runsAlong(part.axis);
    });
  return place;
}

/// The loop along each dimension, if none is cut or joined.
static std::optional<Loops> findLoops(Value tensor, const Place &place) {
  Loops loops;
  for (auto [joined, size] : llvm::zip_equal(place, shapeOf(tensor))) {
    if (joined.size() != (size == 1 ? 0 : 1) ||
        (size != 1 && !joined.front().isWhole()))
      return std::nullopt;
    loops.push_back(size == 1 ? kUnit : joined.front().axis);
  }
  return loops;
}

/// The dimensions that a tensor is to have. A row's statistic lacks the last.
Loops Straightener::layOut(const Place &place) const {
  Loops loops(key + 1, kUnit);
  for (const Parts &joined : place)
    for (const Part &part : joined)
      loops[part.axis] = part.axis;
  if (loops.back() == kUnit)
    loops.pop_back();
  return loops;
}

bool Straightener::isStraight(Value tensor, const Place &place) const {
  Loops wanted = layOut(place);
  if (place.size() > wanted.size())
    wanted.resize(key + 1, kUnit);
  return place.size() <= wanted.size() &&
         findLoops(tensor, place) ==
             Loops(ArrayRef(wanted).take_back(place.size()));
}

/// Sizes are written outside any body.
Expr Straightener::emit(const Size &size) {
  OpBuilder::InsertionGuard guard(b);
  if (auto owner = dyn_cast<linalg::LinalgOp>(b.getBlock()->getParentOp()))
    b.setInsertionPoint(owner);
  return sizes.emitHere(b, size);
}

Expr Straightener::lengthOf(const Part &part) {
  if (part.size)
    return emit(*part.size);
  Size whole = sizes.of(Extent(weights.value, part.axis));
  if (std::optional<Size> length = whole.dividedBy(part.stride))
    return emit(*length);
  Expr stride = max(emit(part.stride), 1);
  return emit(whole) / stride;
}

/// Within a body, the position along a dimension.
Expr Straightener::positionIn(const Parts &joined) {
  Expr position = indexConstant(b, 0);
  for (const Part &part : joined) {
    Expr digit = loopIndex(b, part.axis);
    digit = digit / emit(part.stride);
    if (part.size)
      digit = digit % emit(*part.size);
    if (&part != joined.begin())
      position = position * lengthOf(part);
    position = position + digit;
  }
  return position;
}

/// A view of `tensor` whose dimensions are whole loops. There is none if it
/// runs along just a part of one.
std::optional<Element> Straightener::alongLoops(Value tensor,
                                                const Place &place) {
  if (std::optional<Loops> loops = findLoops(tensor, place))
    return Element{tensor, *loops};
  Parts parts;
  Loops numbers;
  SmallVector<OpFoldResult> fineSizes;
  SmallVector<ReassociationIndices> cuts(place.size()), joins;
  for (auto [i, joined] : llvm::enumerate(place)) {
    if (joined.empty() != (shapeOf(tensor)[i] == 1))
      return std::nullopt;
    for (size_t j : llvm::seq(std::max<size_t>(joined.size(), 1))) {
      cuts[i].push_back(std::ssize(numbers));
      numbers.push_back(joined.empty() ? kUnit : std::ssize(parts) + j);
      fineSizes.push_back(joined.size() > 1
                              ? getAsOpFoldResult(lengthOf(joined[j]).value())
                              : tensor::getMixedSize(b, b.getLoc(), tensor, i));
    }
    parts.append(joined);
  }

  // Each loop gathers its parts, from the outermost to that of stride 1.
  Element result;
  Loops order;
  for (const Part &outermost : parts) {
    if (outermost.size)
      continue;
    result.at.push_back(outermost.axis);
    joins.emplace_back();
    for (const Part *part = &outermost; part;) {
      joins.back().push_back(std::ssize(order));
      order.push_back(part - parts.begin());
      if (part->stride == 1)
        break;
      part = llvm::find_if(parts, [&, outer = *part](const Part &inner) {
        return inner.axis == outer.axis && inner.size &&
               inner.stride * *inner.size == outer.stride;
      });
      if (part == parts.end())
        return std::nullopt;
    }
  }
  if (order.size() != parts.size())
    return std::nullopt;
  Element fine{expand(b, tensor, cuts, fineSizes), numbers};
  result.value = collapse(b, arrange(b, fine, order), joins);
  return result;
}

//===----------------------------------------------------------------------===//
// Ops
//===----------------------------------------------------------------------===//

std::optional<Element> Straightener::rebuildProduct(MatmulOp op,
                                                    const Place &place) {
  Loops loops = layOut(place);
  if ((!isSoftmax && !isBatched(op)) || isWeighted(op.getLhs()) ||
      std::ssize(loops) <= key || atRows(loops) != atRows(weights.at))
    return std::nullopt;
  if (isStraight(op, place))
    return Element::of(op, loops);

  int64_t width = std::ssize(place);
  auto [lhs, rhs] = getFactors(op, loopsOf(op), width);
  std::array factors = {*lhs.stored(), *rhs.stored()};
  for (Element &factor : factors) {
    Place own = llvm::map_to_vector<4>(factor.at, [&](int64_t i) {
      return i == width ? Parts{{key + 1}} : i == kUnit ? Parts() : place[i];
    });
    std::optional<Element> view = alongLoops(factor.value, own);
    if (!view)
      return std::nullopt;
    factor = *view;
  }
  Product written{factors[0], factors[1], key + 1, getElementTypeOrSelf(op)};
  for (const Product &product : {written, written.swapped()})
    if (!op.getGrouped() && product.covers(loops) && product.fits(loops))
      return product.create(b, loops);
  return std::nullopt;
}

/// Whether the elements lie in the order of the weights.
static bool keepsOrder(const Place &place) {
  Loops axes;
  for (const Parts &joined : place)
    for (const Part &part : joined) {
      if (!part.isWhole())
        return false;
      axes.push_back(part.axis);
    }
  return llvm::is_sorted(axes);
}

/// For an op whose operands line up with its result.
std::optional<Element>
Straightener::rebuildAligned(Operation *op, const Place &place,
                             ArrayRef<Element> operands) {
  Loops loops = layOut(place), read = loops;
  if (isa<LogSumExpOp>(op))
    read.push_back(key);
  // Dropout numbers the rows through the whole batch.
  if (isa<DropoutOp>(op) && (place.size() < 2 || !keepsOrder(place)))
    return std::nullopt;
  if (auto pointwise = dyn_cast<Pointwise>(op);
      pointwise && pointwise.needsCoordinates() &&
      (atColumns(place) != Parts{{key}} ||
       atRows(place) != atRows(placeOf(start))))
    return std::nullopt;

  SmallVector<Value> values;
  ShapedType type;
  for (const Element &operand : operands) {
    Value &value = values.emplace_back(operand.value);
    if (!isa<TensorType>(value.getType()))
      continue;
    value = arrange(b, operand, read);
    if (!type)
      type = cast<ShapedType>(value.getType());
    else if (isElementwiseOnTensors(op))
      value = castTo(b, value, type.clone(getElementTypeOrSelf(value)));
  }
  type = type.clone(type.getShape().take_front(loops.size()),
                    getElementTypeOrSelf(op->getResult(0)));
  return Element::of(clone(b, op, type, values)->getResult(0), loops);
}

std::optional<Element>
Straightener::rebuildGeneric(linalg::GenericOp op, const Place &place,
                             ArrayRef<Element> operands) {
  Loops loops = layOut(place), read = loops;
  SmallVector<OpFoldResult> shape;
  for (int64_t loop : loops)
    shape.push_back(loop == kUnit
                        ? b.getIndexAttr(1)
                        : getAsOpFoldResult(lengthOf({loop}).value()));
  Value init = op.getDpsInits().front();
  Value output = tensor::EmptyOp::create(b, shape, getElementTypeOrSelf(init));
  SmallVector<utils::IteratorType> kinds(loops.size(),
                                         utils::IteratorType::parallel);
  if (op.getNumReductionLoops() > 0) {
    auto fill = init.getDefiningOp<linalg::FillOp>();
    if (!fill)
      return std::nullopt;
    output = linalg::FillOp::create(b, fill.value(), output).getResult(0);
    kinds.push_back(utils::IteratorType::reduction);
    read.push_back(key);
  }

  AffineMap all = b.getMultiDimIdentityMap(kinds.size());
  SmallVector<Value> inputs;
  SmallVector<AffineMap> maps;
  for (const Element &operand : operands) {
    inputs.push_back(operand.value);
    maps.push_back(operand.at == read ? all : operand.getMap(kinds.size()));
  }
  maps.push_back(all.getMajorSubMap(loops.size()));
  auto result = linalg::GenericOp::create(
      b, output.getType(), inputs, output, maps, kinds,
      [](OpBuilder &, Location, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(result.getBody());
  IRMapping values;
  // An initial value that an elementwise op reads has become an input.
  for (auto [old, own] : llvm::zip(op.getBody()->getArguments(),
                                   result.getBody()->getArguments()))
    values.map(old, own);
  for (Operation &scalar : *op.getBody()) {
    auto index = dyn_cast<linalg::IndexOp>(scalar);
    if (!index) {
      b.clone(scalar, values);
      continue;
    }
    std::optional<unsigned> i =
        op.getIndexingMapsArray().back().getResultPosition(
            b.getAffineDimExpr(index.getDim()));
    values.map(index.getResult(),
               positionIn(i ? place[*i] : Parts{{key}}).value());
  }
  return Element::of(result.getResult(0), loops);
}

/// `operand` of `op`, repeated to the shape of the result.
static Value broadcast(Builder &b, linalg::GenericOp op, OpOperand &operand) {
  Value init = op.getDpsInits().front();
  Value empty =
      tensor::EmptyOp::create(b, tensor::getMixedSizes(b, b.getLoc(), init),
                              getElementTypeOrSelf(operand.get()));
  return linalg::GenericOp::create(
             b, empty.getType(), operand.get(), empty,
             {op.getMatchingIndexingMap(&operand),
              op.getIndexingMapsArray().back()},
             op.getIteratorTypesArray(),
             [](OpBuilder &inner, Location loc, ValueRange x) {
               linalg::YieldOp::create(inner, loc, x[0]);
             })
      .getResult(0);
}

std::optional<Element> Straightener::rebuild(const ViewWalker &at,
                                             Operation *op) {
  Place place = placeOf(at);
  Value tensor = at.getTensor();
  if (auto product = dyn_cast<MatmulOp>(op))
    return rebuildProduct(product, place);
  if (Value viewed = getViewed(op)) {
    std::optional<ViewWalker> above = at.up();
    std::optional<Element> source = above ? rebuild(*above) : std::nullopt;
    if (source && source->value == viewed && isa<tensor::CastOp>(op) &&
        isStraight(tensor, place))
      source->value = tensor;
    return source;
  }
  auto softmax = dyn_cast<SoftmaxOp>(op);
  auto generic = dyn_cast<linalg::GenericOp>(op);
  bool reduces =
      isa<LogSumExpOp>(op) || (generic && generic.getNumReductionLoops() > 0);
  if ((softmax && place.back() != Parts{{key}}) || !isMemoryEffectFree(op) ||
      (!generic && isa<linalg::LinalgOp>(op)) ||
      (reduces && std::ssize(layOut(place)) > key))
    return std::nullopt;

  // First the operands that are made of scores.
  struct Input {
    OpOperand *use;
    std::optional<ViewWalker> above;
    std::optional<Element> element;
  };
  std::vector<Input> inputs;
  bool hasScores = false, isUnchanged = isStraight(tensor, place);
  for (OpOperand &operand : op->getOpOperands()) {
    if (generic && generic.isDpsInit(&operand) &&
        (reduces || !generic.payloadUsesValueFromOperand(&operand)))
      continue;
    auto &[use, above, element] = inputs.emplace_back(Input{&operand});
    if (!softmax)
      above = at.up(operand, key);
    else if (operand.getOperandNumber() == 0)
      above = at.across(operand.get());
    if (!above)
      continue;
    for (auto [i, joined] : llvm::enumerate(above->getParts()))
      if (reduces && joined == Parts{{key}} &&
          sizes.of(Extent(operand.get(), i)) !=
              sizes.of(Extent(weights.value, key)))
        return std::nullopt;
    element = rebuild(*above);
    hasScores |= element.has_value();
    isUnchanged &= !element || element->value == operand.get();
  }
  if (!hasScores)
    return std::nullopt;
  if (isUnchanged)
    return Element{tensor, *findLoops(tensor, place)};

  b.setLoc(op->getLoc());
  b.setInsertionPoint(op);
  SmallVector<Element> operands;
  for (auto &[use, above, element] : inputs) {
    if (!isa<TensorType>(use->get().getType()))
      element = Element{use->get()};
    if (!element && above)
      element = alongLoops(use->get(), placeOf(*above));
    if (!element && generic && !reduces)
      element = alongLoops(broadcast(b, generic, *use), place);
    if (!element)
      return std::nullopt;
    operands.push_back(*element);
  }
  return generic ? rebuildGeneric(generic, place, operands)
                 : rebuildAligned(op, place, operands);
}

/// The walker's tensor with the dimensions of the weights, if it is made of
/// scores. One that has them already, as have all above it, stays.
std::optional<Element> Straightener::rebuild(const ViewWalker &at) {
  for (const Visit &visit : visits)
    if (visit.at.getTensor() == at.getTensor() &&
        placeOf(visit.at) == placeOf(at))
      return visit.result;
  Operation *op = at.getTensor().getDefiningOp();
  if (!op || depth == kMaxScoreOps || visits.size() > 8 * kMaxScoreOps ||
      op->getBlock() != weights.value.getParentBlock())
    return std::nullopt;
  b.setLoc(op->getLoc());
  b.setInsertionPoint(op);
  ++depth;
  std::optional<Element> result = rebuild(at, op);
  --depth;
  visits.push_back({at, result});
  return result;
}

/// A row's sum that is applied after the product must see the new scores too.
void Straightener::rebuildReductions() {
  std::vector<ViewWalker> reached;
  DenseSet<Value> seen;
  auto reach = [&](const ViewWalker &at) {
    if (seen.insert(at.getTensor()).second)
      reached.push_back(at);
  };
  for (const Visit &visit : visits)
    if (visit.result)
      reach(visit.at);
  std::vector<ViewWalker> reductions;
  for (size_t i = 0; i < std::min(reached.size(), 8 * kMaxScoreOps); ++i)
    for (OpOperand &use : reached[i].getTensor().getUses()) {
      if (std::optional<ViewWalker> next = reached[i].down(use))
        reach(*next);
      else if (std::optional<ViewWalker> row = reached[i].down(use, key))
        reductions.push_back(*row);
    }
  for (const ViewWalker &row : reductions) {
    Value old = row.getTensor();
    std::optional<Loops> loops = findLoops(old, placeOf(row));
    std::optional<Element> result = loops ? rebuild(row) : std::nullopt;
    if (!result || result->value == old)
      continue;
    b.setInsertionPointAfterValue(old);
    old.replaceAllUsesWith(arrangeLike(b, *result, {old, *loops}));
  }
}

void Straightener::straighten(MatmulOp product) {
  std::optional<Element> result =
      weights.runsAlong(key) ? rebuild(start) : std::nullopt;
  if (!result)
    return;
  if (result->value != weights.value) {
    b.setInsertionPoint(product);
    product.getLhsMutable().assign(arrangeLike(b, *result, weights));
  }
  rebuildReductions();
}

void straightenScores(func::FuncOp function, FunctionSizes &sizes) {
  sizes.forgetOps();
  SmallVector<MatmulOp> products;
  function.walk([&](MatmulOp op) { products.push_back(op); });
  SetVector<Block *> blocks;
  blocks.insert(&function.front());
  for (MatmulOp product : products) {
    blocks.insert(product->getBlock());
    SetVector<Operation *> ops =
        findAbove(product.getLhs(), isPointwise, kMaxScoreOps);
    bool isSoftmax = llvm::any_of(ops, llvm::IsaPred<SoftmaxOp>);
    if (isSoftmax || (isBatched(product) && llvm::any_of(ops, computes)))
      Straightener(product.getLhs(), isSoftmax, sizes).straighten(product);
  }
  for (Block *block : blocks)
    sortTopologically(block);
}

} // namespace attn
