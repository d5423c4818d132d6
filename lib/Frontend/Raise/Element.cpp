#include "lib/Frontend/Raise/Element.h"

#include "lib/Sizes/Sizes.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

static Loops markUnits(Loops loops, ArrayRef<int64_t> shape) {
  for (auto [loop, size] : llvm::zip_equal(loops, shape))
    if (size == 1)
      loop = kUnit;
  return loops;
}

static Loops withoutUnits(ArrayRef<int64_t> loops) {
  return llvm::filter_to_vector(loops, [](int64_t x) { return x != kUnit; });
}

Element Element::of(Value tensor) { return of(tensor, loopsOf(tensor)); }

Element Element::of(Value tensor, ArrayRef<int64_t> loops) {
  if (!isa<TensorType>(tensor.getType()))
    return {tensor};
  ArrayRef<int64_t> shape = shapeOf(tensor);
  return {tensor, markUnits(Loops(loops.take_back(shape.size())), shape)};
}

bool Element::runsAlongAll(ArrayRef<int64_t> loops) const {
  return llvm::all_of(withoutUnits(loops),
                      [&](int64_t loop) { return runsAlong(loop); });
}

AffineMap Element::getMap(unsigned loopCount) const {
  mlir::Builder b(value.getContext());
  auto indices = llvm::map_to_vector(at, [&](int64_t loop) {
    return loop == kUnit ? b.getAffineConstantExpr(0)
                         : b.getAffineDimExpr(loop);
  });
  return AffineMap::get(loopCount, 0, indices, b.getContext());
}

static bool isInBody(Value value) {
  return isa<linalg::LinalgOp>(value.getParentBlock()->getParentOp());
}

/// A scalar from outside a body is the same at every point.
static Element elementAt(Value value, const Loops &loops) {
  bool varies = isInBody(value) || isa<TensorType>(value.getType());
  return {value, varies ? loops : Loops()};
}

Element Element::inBody(linalg::LinalgOp op, Value scalar) {
  return {scalar,
          markUnits(llvm::to_vector(llvm::seq<int64_t>(op.getNumLoops())),
                    op.getStaticLoopRanges())};
}

/// The element of `operand` that its op touches at the point `loops`.
static std::optional<Element> readOperand(OpOperand &operand,
                                          ArrayRef<int64_t> loops) {
  auto op = cast<linalg::LinalgOp>(operand.getOwner());
  Element element{operand.get()};
  for (auto [index, size] :
       llvm::zip_equal(op.getMatchingIndexingMap(&operand).getResults(),
                       op.getShape(&operand))) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    if (size != 1 && (!loop || loops[loop.getPosition()] == kUnit ||
                      element.runsAlong(loops[loop.getPosition()])))
      return std::nullopt;
    element.at.push_back(size == 1 ? kUnit : loops[loop.getPosition()]);
  }
  return element;
}

/// The point of a linalg op's loops that writes `result`, with `reduced` for
/// each loop that the result lacks.
static std::optional<Loops> findWriter(linalg::LinalgOp op,
                                       const Element &result, int64_t reduced) {
  Loops loops(op.getNumLoops(), reduced);
  AffineMap map = op.getIndexingMapMatchingResult(cast<OpResult>(result.value));
  for (auto [index, loop] : llvm::zip_equal(map.getResults(), result.at)) {
    auto dim = dyn_cast<AffineDimExpr>(index);
    if (dim && loops[dim.getPosition()] == reduced)
      loops[dim.getPosition()] = loop;
    else if (loop != kUnit)
      return std::nullopt;
  }
  return markUnits(loops, op.getStaticLoopRanges());
}

/// Through a reshape that only adds or drops dimensions of size 1.
static std::optional<Element> stepThroughUnits(const Element &element) {
  std::optional<ViewWalker> source = ViewWalker(element.value).up();
  if (!source)
    return std::nullopt;
  Element before{source->getTensor()};
  for (auto [axes, size] :
       llvm::zip_equal(source->getAxes(), shapeOf(before.value))) {
    Loops loops = withoutUnits(
        llvm::map_to_vector(axes, [&](int64_t i) { return element.at[i]; }));
    if (loops.size() != (size == 1 ? 0 : 1))
      return std::nullopt;
    before.at.push_back(size == 1 ? kUnit : loops.front());
  }
  return before;
}

/// The same number one op earlier, if that op only hands it on.
static std::optional<Element> step(const Element &element) {
  if (auto argument = dyn_cast<BlockArgument>(element.value)) {
    auto op = dyn_cast<linalg::LinalgOp>(argument.getOwner()->getParentOp());
    if (!op)
      return std::nullopt;
    OpOperand *operand = op.getMatchingOpOperand(argument);
    if (op.isDpsInit(operand) && op.getNumReductionLoops() > 0)
      return std::nullopt;
    return readOperand(*operand, element.at);
  }
  Operation *producer = element.value.getDefiningOp();
  if (isa<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(producer))
    return stepThroughUnits(element);
  if (auto splat = dyn_cast<tensor::SplatOp>(producer))
    return Element{splat.getInput()};
  auto op = dyn_cast<linalg::LinalgOp>(producer);
  if (!op || op.getNumReductionLoops() > 0)
    return std::nullopt;
  constexpr int64_t missing = -2;
  std::optional<Loops> loops = findWriter(op, element, missing);
  if (!loops || llvm::is_contained(*loops, missing))
    return std::nullopt;
  unsigned number = cast<OpResult>(element.value).getResultNumber();
  return elementAt(op.getBlock()->getTerminator()->getOperand(number), *loops);
}

Element Element::settled() const {
  Element element = *this;
  while (std::optional<Element> before = step(element))
    element = *before;
  return element;
}

std::optional<Element> Element::stored() const {
  std::optional<Element> earliest;
  for (std::optional<Element> at = *this; at; at = step(*at))
    if (isa<TensorType>(at->value.getType()))
      earliest = at;
  return earliest;
}

Element Element::operand(unsigned index) const {
  Element result = settled();
  return elementAt(result.value.getDefiningOp()->getOperand(index), result.at);
}

Element Element::unconverted() const {
  return is<arith::ExtFOp, arith::TruncFOp>() ? operand(0).unconverted()
                                              : *this;
}

/// Exporters compute even a scale from constants, in tensors of one element.
static Attribute evaluate(const Element &element, int depth) {
  Value source = element.settled().value;
  Attribute number;
  if (matchPattern(source, m_Constant(&number))) {
    auto splat = dyn_cast<SplatElementsAttr>(number);
    return splat ? splat.getSplatValue<Attribute>() : number;
  }
  Operation *op = source.getDefiningOp();
  if (depth == 0 || !op || op->getNumResults() != 1 ||
      !OpTrait::hasElementwiseMappableTraits(op) ||
      isa<TensorType>(source.getType()))
    return {};
  SmallVector<Attribute> operands;
  for (unsigned i : llvm::seq(op->getNumOperands()))
    if (!isa_and_present<FloatAttr, IntegerAttr>(
            operands.emplace_back(evaluate(element.operand(i), depth - 1))))
      return {};
  // Upstream does not fold a conversion that rounds.
  if (isa<arith::TruncFOp>(op))
    return FloatAttr::get(source.getType(),
                          cast<FloatAttr>(operands[0]).getValueAsDouble());
  // Folding may change the op.
  OwningOpRef<Operation *> copy = op->clone();
  SmallVector<OpFoldResult> results;
  if (failed((*copy)->fold(operands, results)) || results.empty())
    return {};
  return dyn_cast<Attribute>(results.front());
}

std::optional<double> Element::asNumber() const {
  Attribute number = evaluate(*this, /*depth=*/8);
  if (auto real = dyn_cast_if_present<FloatAttr>(number))
    return real.getValueAsDouble();
  if (auto whole = dyn_cast_if_present<IntegerAttr>(number))
    return whole.getValue().roundToDouble(
        /*isSigned=*/!whole.getType().isInteger(1));
  return std::nullopt;
}

/// Exporters repeat a few ops at most, and a deep search could take long.
static bool isSame(Element lhs, Element rhs, int depth) {
  lhs = lhs.settled(), rhs = rhs.settled();
  if (lhs.value == rhs.value && lhs.at == rhs.at)
    return true;
  if (std::optional<double> number = lhs.asNumber())
    return number == rhs.asNumber();
  Operation *left = lhs.value.getDefiningOp(),
            *right = rhs.value.getDefiningOp();
  if (depth == 0 || !left || !right || left->getName() != right->getName() ||
      getElementTypeOrSelf(lhs.value) != getElementTypeOrSelf(rhs.value))
    return false;
  if (auto index = dyn_cast<linalg::IndexOp>(left))
    return lhs.at[index.getDim()] ==
           rhs.at[cast<linalg::IndexOp>(right).getDim()];
  if (!OpTrait::hasElementwiseMappableTraits(left) ||
      left->getNumResults() != 1 ||
      left->getAttrDictionary() != right->getAttrDictionary())
    return false;
  return llvm::all_of(llvm::seq(left->getNumOperands()), [&](unsigned i) {
    return isSame(lhs.operand(i), rhs.operand(i), depth - 1);
  });
}

bool Element::sameAs(const Element &other) const {
  return isSame(*this, other, /*depth=*/10);
}

std::optional<Reduction> Reduction::match(const Element &result, int64_t loop) {
  Element total = result.settled();
  auto op = total.value.getDefiningOp<linalg::LinalgOp>();
  if (!op)
    return std::nullopt;
  constexpr int64_t reduced = -2;
  std::optional<Loops> loops = findWriter(op, total, reduced);
  if (!loops || llvm::count(*loops, reduced) != 1)
    return std::nullopt;
  unsigned position = llvm::find(*loops, reduced) - loops->begin();
  (*loops)[position] = loop;

  unsigned number = cast<OpResult>(total.value).getResultNumber();
  Value sofar = op.getMatchingBlockArgument(op.getDpsInitOperand(number));
  Operation *combiner =
      op.getBlock()->getTerminator()->getOperand(number).getDefiningOp();
  if (!combiner || combiner->getNumOperands() != 2 ||
      llvm::count(combiner->getOperands(), sofar) != 1)
    return std::nullopt;
  Value term = combiner->getOperand(combiner->getOperand(0) == sofar);
  return Reduction{combiner,
                   {op.getDpsInits()[number], total.at},
                   elementAt(term, *loops),
                   getExtent(op, position)};
}

Extent getExtent(linalg::LinalgOp op, unsigned loop) {
  Value operand;
  unsigned dimension = 0;
  (void)op.mapIterationSpaceDimToOperandDim(loop, operand, dimension);
  return {operand, dimension};
}

void replaceWithInput(RewriterBase &rewriter, linalg::GenericOp op,
                      Value scalar, const Element &input) {
  unsigned position = op.getNumDpsInputs();
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  maps.insert(maps.begin() + position, input.getMap(op.getNumLoops()));
  rewriter.modifyOpInPlace(op, [&] {
    op.getInputsMutable().append(input.value);
    op.setIndexingMapsAttr(rewriter.getAffineMapArrayAttr(maps));
    op.getBody()->insertArgument(position, scalar.getType(), scalar.getLoc());
  });
  rewriter.replaceOp(scalar.getDefiningOp(),
                     op.getBody()->getArgument(position));
}

Element materialize(Builder &b, const Element &element) {
  if (std::optional<Element> stored = element.stored())
    return *stored;
  auto op = cast<linalg::LinalgOp>(
      Value(element.value).getParentBlock()->getParentOp());
  Exprs sizes;
  for (unsigned loop : llvm::seq(op.getNumLoops()))
    sizes.push_back(sizeOf(b, getExtent(op, loop)));
  Value empty = createEmpty(
      b,
      RankedTensorType::get(op.getStaticLoopRanges(), element.value.getType()),
      sizes);
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  maps.push_back(b.getMultiDimIdentityMap(sizes.size()));
  auto copy = linalg::GenericOp::create(
      b, empty.getType(), op->getOperands(), empty, maps,
      SmallVector<utils::IteratorType>(sizes.size(),
                                       utils::IteratorType::parallel),
      [&](OpBuilder &inner, Location loc, ValueRange arguments) {
        IRMapping values;
        values.map(op.getBlock()->getArguments(), arguments);
        for (Operation &scalar : op.getBlock()->without_terminator())
          inner.clone(scalar, values);
        linalg::YieldOp::create(inner, loc, values.lookup(element.value));
      });
  return {copy.getResult(0), element.at};
}

/// Groups the dimensions of `loops` so that each of those in `extra`, which are
/// units, joins a neighbour.
static SmallVector<ReassociationIndices> groupAround(ArrayRef<bool> extra) {
  SmallVector<ReassociationIndices> groups;
  ReassociationIndices pending;
  for (auto [i, isExtra] : llvm::enumerate(extra)) {
    pending.push_back(i);
    if (!isExtra)
      groups.push_back(std::exchange(pending, {}));
  }
  if (!groups.empty())
    groups.back().append(pending);
  return groups;
}

/// Drops the first units of a tensor, or adds units where `wanted` has them.
static Element changeRank(Builder &b, const Element &element,
                          ArrayRef<int64_t> wanted) {
  int64_t excess = std::ssize(element.at) - std::ssize(wanted);
  if (excess == 0)
    return element;
  Element result;
  SmallVector<bool> extra;
  if (excess > 0) {
    for (int64_t loop : element.at) {
      extra.push_back(loop == kUnit && excess-- > 0);
      if (!extra.back())
        result.at.push_back(loop);
    }
    result.value =
        tensor::CollapseShapeOp::create(b, element.value, groupAround(extra));
    return result;
  }
  SmallVector<OpFoldResult> own = tensor::getMixedSizes(b, b.getLoc(),
                                                        element.value),
                            sizes;
  size_t next = 0;
  for (int64_t loop : wanted) {
    bool hasUnit = next < own.size() && element.at[next] == kUnit;
    extra.push_back(next == own.size() ||
                    (loop == kUnit && !hasUnit && excess < 0));
    excess += extra.back();
    result.at.push_back(extra.back() ? kUnit : element.at[next]);
    sizes.push_back(extra.back() ? b.getIndexAttr(1) : own[next++]);
  }
  auto type = RankedTensorType::get(decomposeMixedValues(sizes).first,
                                    getElementTypeOrSelf(element.value));
  result.value = tensor::ExpandShapeOp::create(b, type, element.value,
                                               groupAround(extra), sizes);
  return result;
}

Value arrange(Builder &b, const Element &element, ArrayRef<int64_t> loops) {
  Loops wanted = llvm::map_to_vector(loops, [&](int64_t loop) {
    return element.runsAlong(loop) ? loop : kUnit;
  });
  Element view = changeRank(b, element, wanted);
  SmallVector<int64_t> permutation;
  for (int64_t loop : wanted) {
    int64_t *found = llvm::find(view.at, loop);
    permutation.push_back(found - view.at.begin());
    // The next unit must find another dimension.
    *found = -2;
  }
  return transpose(b, view.value, permutation);
}

Value arrangeLike(Builder &b, const Element &element, const Element &model) {
  return castTo(b, arrange(b, element, model.at), model.value.getType());
}

} // namespace attn
