#include "lib/Fusion/Epilogue.h"

#include "dialect/ScoreRegions.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Sizes/Views.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace attn {

using Dimensions = SmallVector<ReassociationIndices>;

/// Keeps an epilogue's code in proportion to its kernel's.
static constexpr size_t kMaxEpilogueOps = 64;

SmallVector<OpOperand *> findReads(Value tensor) {
  SmallVector<OpOperand *> uses;
  for (OpOperand &use : tensor.getUses())
    if (!isa<tensor::DimOp>(use.getOwner()))
      uses.push_back(&use);
  return uses;
}

/// The kernel's dimensions, in the order of memory.
static SmallVector<int64_t> flatten(const Dimensions &dimensions) {
  SmallVector<int64_t> order;
  for (const ReassociationIndices &joined : dimensions)
    llvm::append_range(order, joined);
  return order;
}

/// How many of the kernel's rows a norm's channels span, or 0 if unknown.
static int64_t countRows(const View &start, ArrayRef<int64_t> channels) {
  int64_t rows = 1;
  for (int64_t i : channels.drop_back())
    rows *= std::max<int64_t>(start[i].staticSize(), 0);
  return rows;
}

/// Control flow can only yield a tensor that it has updated in place.
static bool hasFreeDestination(OpOperand &use) {
  auto op = dyn_cast<linalg::LinalgOp>(use.getOwner());
  if (!op || isa<FunctionOpInterface>(op->getParentOp()))
    return true;
  Value destination = op.getDpsInits().front();
  return destination == use.get() ||
         (destination.getDefiningOp<tensor::EmptyOp>() &&
          destination.getParentBlock() == op->getBlock());
}

namespace {

class EpilogueFinder {
public:
  EpilogueFinder(const View &start, EpilogueReach reach)
      : start(start), reach(reach) {}

  SmallVector<EpilogueStep> run();

private:
  Dimensions getDimensions(const ViewWalker &walker) const;
  std::optional<ViewWalker> follow(OpOperand &use);
  bool canEndIn(const EpilogueStep &step) const;

  View start;
  EpilogueReach reach;
  DenseMap<Value, ViewWalker> members;
};

} // namespace

Dimensions EpilogueFinder::getDimensions(const ViewWalker &walker) const {
  SmallVector<int64_t> toKernel = invertPermutationVector(start.layout);
  Dimensions dimensions(walker.getAxes());
  for (ReassociationIndices &joined : dimensions)
    for (int64_t &axis : joined)
      axis = toKernel[axis];
  return dimensions;
}

std::optional<ViewWalker> EpilogueFinder::follow(OpOperand &use) {
  Operation *op = use.getOwner();
  const ViewWalker &walker = members.at(use.get());
  if (getComputeType(op).isF64())
    return std::nullopt;
  if (auto norm = dyn_cast<GroupNormOp>(op)) {
    // Each group must lie within one row of the kernel.
    ReassociationIndices channels = getDimensions(walker)[norm.getAxes()[0]];
    if (reach != EpilogueReach::Norms || use.getOperandNumber() != 0 ||
        norm.getAxes().size() != 1 || channels.empty() ||
        channels.back() != std::ssize(start.layout) - 1)
      return std::nullopt;
    int64_t rows = countRows(start, channels);
    return rows > 0 && norm.getGroups() % rows == 0 ? std::optional(walker)
                                                    : std::nullopt;
  }
  std::optional<ViewWalker> next = isPointwise(op) && hasFreeDestination(use)
                                       ? walker.down(use)
                                       : std::nullopt;
  if (!next || (reach == EpilogueReach::Elements &&
                (shapeOf(op->getResult(0)) != shapeOf(use.get()) ||
                 !llvm::is_sorted(flatten(getDimensions(*next))))))
    return std::nullopt;
  // Scalar code takes index 0 along a unit, so units must stay the same.
  auto isUnit = [&](int64_t axis) { return shapeOf(start.tensor)[axis] == 1; };
  for (auto [size, axes] :
       llvm::zip_equal(shapeOf(op->getResult(0)), next->getAxes()))
    if ((size == 1) != llvm::all_of(axes, isUnit))
      return std::nullopt;
  return next;
}

bool EpilogueFinder::canEndIn(const EpilogueStep &step) const {
  return isa<Float16Type, BFloat16Type, Float32Type>(
             getElementTypeOrSelf(step.op->getResult(0))) &&
         (reach == EpilogueReach::Elements ||
          (flatten(step.dimensions).size() == start.layout.size() &&
           !llvm::is_contained(step.dimensions, ReassociationIndices())));
}

SmallVector<EpilogueStep> EpilogueFinder::run() {
  // An epilogue cannot read what its own kernel has yet to finish.
  SetVector<Operation *> later;
  for (Value result : start.tensor.getDefiningOp()->getResults())
    if (result != start.tensor)
      later.insert_range(findDependents(result));

  SmallVector<EpilogueStep> steps;
  size_t closed = 0;
  members.try_emplace(start.tensor, start.tensor);
  SmallVector<OpOperand *> open = findReads(start.tensor);
  auto isNear = [&](OpOperand *use) {
    return use->getOwner()->getBlock() == start.tensor.getParentBlock();
  };
  while (!open.empty() && steps.size() < kMaxEpilogueOps &&
         llvm::all_of(open, isNear)) {
    OpOperand *first = *llvm::min_element(open, [](OpOperand *x, OpOperand *y) {
      return x->getOwner()->isBeforeInBlock(y->getOwner());
    });
    Operation *op = first->getOwner();
    std::optional<ViewWalker> next = follow(*first);
    auto agrees = [&](OpOperand *use) {
      std::optional<ViewWalker> own =
          use->getOwner() == op ? follow(*use) : next;
      return own && own->getAxes() == next->getAxes();
    };
    // What comes before a norm reaches the result only through it.
    bool isNorm = isa<GroupNormOp>(op);
    if (!next || later.contains(op) || !llvm::all_of(open, agrees) ||
        (isNorm && open.size() > 1))
      break;
    reach = isNorm ? EpilogueReach::Views : reach;
    members.try_emplace(op->getResult(0), *next);
    steps.push_back({op, getDimensions(*next)});
    llvm::erase_if(open, [&](OpOperand *use) { return use->getOwner() == op; });
    if (open.empty() && canEndIn(steps.back()))
      closed = steps.size();
    llvm::append_range(open, findReads(op->getResult(0)));
  }
  steps.truncate(closed);
  return steps;
}

SmallVector<EpilogueStep> findEpilogue(const View &start, EpilogueReach reach) {
  return EpilogueFinder(start, reach).run();
}

EpilogueBuilder::EpilogueBuilder(Builder &outer, const View &start,
                                 ArrayRef<Expr> sizes)
    : outer(outer), sizes(sizes),
      scalarizer(outer, body, /*dots=*/Value(), sizes.size()), start(start),
      last(start.tensor), element(scalarizer.getArgument()) {
  for (int64_t i : invertPermutationVector(start.layout))
    dimensions.push_back({i});
}

void EpilogueBuilder::scale(double factor) { element = element * factor; }

void EpilogueBuilder::scaleAsOnDiagonal(Value dots, Value weights,
                                        Expr offset) {
  Exprs point(scalarizer.getCoordinates());
  atColumns(point) = atRows(point) + scalarizer.scalar(offset.value());
  if (dots)
    scalarizer.bind(dots, point, element);
  Expr weight = scalarizer.elementOf(weights, point).toF32();
  element = dots ? weight : weight * element;
}

/// Where the kernel's element lies in the last tensor.
Exprs EpilogueBuilder::getPoint() {
  return llvm::map_to_vector<4>(dimensions, [&](const auto &joined) {
    auto [entry, isNew] = positions.try_emplace(joined);
    Expr &position = entry->second;
    if (isNew) {
      position = indexConstant(element.builder(), 0);
      for (int64_t i : joined)
        position = position * scalarizer.scalar(sizes[i].value()) +
                   scalarizer.getCoordinates()[i];
    }
    return position;
  });
}

Expr EpilogueBuilder::normalize(GroupNormOp norm) {
  Builder &b = element.builder();
  int64_t rows = countRows(start, dimensions[norm.getAxes().front()]);
  Expr result(b,
              NormalizeOp::create(b, element.toF32(), norm.getGroups() / rows,
                                  norm.getEpsilon(), norm.getRms()));
  if (norm.getWeight())
    result =
        result * scalarizer.elementOf(norm.getWeight(), getPoint()).toF32();
  if (norm.getBias())
    result = result + scalarizer.elementOf(norm.getBias(), getPoint()).toF32();
  hasNorm = true;
  return result;
}

void EpilogueBuilder::absorbReaders(EpilogueReach reach) {
  // What others read too, such as a residual stream, is stored anyway.
  scalarizer.inlines = [&](Operation *op) {
    Value result = op->getResult(0);
    return result == last || getViewed(op) || findReads(result).size() < 2 ||
           op->getNumOperands() == 0 || isa<linalg::FillOp>(op);
  };
  DenseMap<Value, Expr> elements = {{last, element}};
  scalarizer.bind(last, getPoint(), element);
  for (const auto &[op, own] : findEpilogue(start, reach)) {
    last = op->getResult(0);
    dimensions = own;
    if (auto norm = dyn_cast<GroupNormOp>(op))
      element = normalize(norm);
    else if (Value viewed = getViewed(op))
      element = elements.at(viewed);
    else
      element = scalarizer.elementOf(last, getPoint());
    elements[last] = element;
    scalarizer.bind(last, getPoint(), element);
  }
}

Value EpilogueBuilder::createOutput() const {
  SmallVector<OpFoldResult> mixed;
  for (int64_t i : flatten(dimensions))
    mixed.push_back(getAsOpFoldResult(sizes[i].value()));
  return tensor::EmptyOp::create(outer, mixed, getElementTypeOrSelf(last));
}

DenseI64ArrayAttr EpilogueBuilder::getLayout() const {
  SmallVector<int64_t> order = flatten(dimensions);
  if (isIdentityPermutation(order))
    return {};
  return outer.getDenseI64ArrayAttr(invertPermutationVector(order));
}

void EpilogueBuilder::finish(Region &region, MutableOperandRange captures) {
  Operation *kernel = region.getParentOp();
  Builder &b = element.builder();
  auto yield = YieldOp::create(b, element.toF32().value());
  region.takeBody(body);
  widenFloats(region, b.getF32Type());
  IRRewriter rewriter(b.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, kernel);
  if (yield.getOperand(0) == region.getArgument(0)) {
    rewriter.eraseBlock(&region.front());
  } else {
    captures.assign(scalarizer.getCaptures());
    eraseUnusedCaptures(captures, {&region});
  }
  if (hasNorm)
    emitRemark(kernel->getLoc()) << "takes the norm within the same kernel";

  Dimensions groups = dimensions;
  int64_t next = 0;
  for (ReassociationIndices &group : groups)
    for (int64_t &position : group)
      position = next++;
  outer.setInsertionPointAfter(kernel);
  SmallVector<Value> inputs(scalarizer.getCaptures());
  inputs.push_back(start.tensor);
  recordSources(kernel, last, inputs);
  last.replaceAllUsesWith(castTo(
      outer, collapse(outer, kernel->getResult(0), groups), last.getType()));
  // A gate, say, may be computed after the kernel.
  sortTopologically(kernel->getBlock());
}

} // namespace attn
