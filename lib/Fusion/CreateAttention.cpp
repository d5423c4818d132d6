#include "lib/Fusion/CreateAttention.h"

#include "dialect/RecurrenceOps.h"
#include "lib/Analysis/Reach.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/JoinProducts.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

/// The narrowest V that every key loop takes. Kernels never read an idle one.
static constexpr int64_t kIdleWidth = 8;

Value createOnes(Builder &b, Extent rows, Type element, int64_t columns) {
  auto type = RankedTensorType::get({rows.staticSize(), columns}, element);
  Value empty =
      createEmpty(b, type, {sizeOf(b, rows), indexConstant(b, columns)});
  return linalg::FillOp::create(b, constant(b, element, 1).value(), empty)
      .getResult(0);
}

static Type elementOf(const View &view) {
  return getElementTypeOrSelf(view.tensor);
}

/// Kernels take Q, K and V in one type. Where Q and K were widened from V's,
/// they are read as they were, which changes no product.
static void unifyTypes(Builder &b, View &query, View &key, View &value) {
  if (llvm::all_equal({elementOf(query), elementOf(key), elementOf(value)}))
    return;
  auto narrow = [](const View &view) {
    auto widening = view.tensor.getDefiningOp<arith::ExtFOp>();
    View source = viewOf(widening ? widening.getIn() : view.tensor);
    source.layout = applyPermutation(source.layout, view.layout);
    return source;
  };
  if (llvm::all_equal({elementOf(narrow(query)), elementOf(narrow(key)),
                       elementOf(value)})) {
    query = narrow(query);
    key = narrow(key);
    return;
  }
  for (View *view : {&query, &key, &value})
    view->tensor = convertFloats(b, view->tensor, b.getF32Type());
}

static SmallVector<Value> createOutputs(Builder &b, const Head &head) {
  Exprs sizes;
  SmallVector<int64_t> shape;
  if (MatmulOp product = head.product) {
    // In terms of the product's operands, since its result is about to go.
    ReifiedRankedShapedTypeDims shapes;
    (void)reifyResultShapes(b, product, shapes);
    sizes = wrap(b, getValueOrCreateConstantIndexOp(b, b.getLoc(), shapes[0]));
    llvm::append_range(shape, shapeOf(product));
  } else {
    sizes = sizesOf(b, head.scores);
    llvm::append_range(shape, shapeOf(head.scores));
    shape.back() = kIdleWidth;
  }
  auto inF32 = [&](size_t rank) {
    return createEmpty(
        b,
        RankedTensorType::get(ArrayRef(shape).take_front(rank), b.getF32Type()),
        ArrayRef(sizes).take_front(rank));
  };
  SmallVector<Value> outputs = {
      head.output
          ? createEmpty(b, head.output->tensor.getType(),
                        applyPermutation(sizes, invertPermutationVector(
                                                    head.output->layout)))
          : inF32(shape.size())};
  if (head.hasRowResult)
    outputs.push_back(inF32(shape.size() - 1));
  return outputs;
}

/// Whether `op`'s result has a number for each query and key if its operands
/// do.
static bool keepsMatrix(Operation *op) {
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  if (!linalg)
    return !isa<MatmulOp, LogSumExpOp, AttentionOp, LinearAttentionOp>(op);
  AffineMap result = linalg.getIndexingMapsArray().back();
  auto isReduced = [&](AffineExpr index) {
    return isa<AffineDimExpr>(index) && !result.getResultPosition(index);
  };
  return llvm::none_of(linalg.getIndexingMapsArray(), [&](AffineMap map) {
    return llvm::any_of(map.getResults().take_back(2), isReduced);
  });
}

/// Reading a matrix that is made from the scores would keep those in memory.
static llvm::Error checkCaptures(ArrayRef<Value> captures,
                                 ArrayRef<Operation *> products) {
  for (Value capture : captures) {
    Operation *producer = capture.getDefiningOp();
    SetVector<Operation *> above = findAbove(capture, keepsMatrix);
    for (Operation *product : products)
      if (isa<TensorType>(capture.getType()) && above.contains(product))
        return producer == product ? refuse(Obstacle::OtherScore)
                                   : refuse(Obstacle::NotElementwise,
                                            producer->getName().getStringRef());
  }
  return llvm::Error::success();
}

/// Whether `capture` picks one element from each row of `products`' scores.
static bool picksScores(Value capture, ArrayRef<Operation *> products) {
  return llvm::any_of(findAbove(capture, isPointwise), [&](Operation *op) {
    std::optional<Fold> fold = Fold::match(op);
    if (!isa<linalg::LinalgOp>(op) || isPointwise(op) ||
        (fold && isa<arith::AddFOp>(fold->combiner)))
      return false;
    return llvm::any_of(products, [&](Operation *product) {
      return findDependents(product->getResult(0)).contains(op);
    });
  });
}

/// Whether the op tests x = m, x < m or x − m < 0, where m is one of the x.
static bool testsTie(AttentionOp op, ArrayRef<Operation *> products) {
  if (op.getScore().empty())
    return false;
  RegionValues values(op.getScore(), op.getRank());
  auto isPicked = [&](Value value) {
    auto read = skipConversions(value).getDefiningOp<ReadOp>();
    return read && picksScores(values.getCapture(read.getTable()), products);
  };
  for (Operation *test : op.getScore().getOps<arith::CmpFOp>()) {
    if (auto difference = test->getOperand(0).getDefiningOp<arith::SubFOp>();
        difference && asNumber(test->getOperand(1)) == 0.0)
      test = difference;
    if (values.usesScore(test->getResult(0)) &&
        llvm::any_of(test->getOperands(), isPicked))
      return true;
  }
  return false;
}

static bool isInF64(Operation *op) { return op && getComputeType(op).isF64(); }

llvm::Expected<AttentionOp> AttentionFactory::create(Builder &b,
                                                     const Head &head) {
  MatmulOp product = head.product;
  Value weights = product ? product.getLhs() : head.scores;
  unsigned rank = shapeOf(product ? product : head.scores).size();
  MatrixCode matrix(b, head.scores, rank, shapeOf(weights), &spelled);
  matrices.clear();
  dots = nullptr;
  // Without a product, a kernel pays only if the matrix is not stored anyway.
  if (matrix.leaves.empty() &&
      llvm::none_of(matrix.passed, llvm::IsaPred<linalg::LinalgOp>) &&
      (matrix.readsMatrix() || atRows(shapeOf(weights)) == 1))
    return refuse(Obstacle::NoProduct);
  for (const MatrixCode::Leaf &leaf : matrix.leaves)
    matrices.push_back(leaf.op);
  llvm::append_range(matrices, matrix.passed);
  if (getElementTypeOrSelf(weights).isF64() || isInF64(product) ||
      llvm::any_of(matrix.leaves, [](auto &leaf) { return isInF64(leaf.op); }))
    return refuse(Obstacle::DoublePrecision);
  SmallVector<Extent> extents;
  for (int64_t i : llvm::seq<int64_t>(rank - 2))
    extents.push_back(product ? product.getSourceOf(i) : Extent(weights, i));
  extents.append({{weights, kRows}, {weights, kColumns}});

  std::optional<View> value;
  if (product)
    value = viewOf(product.getRhs(), product.getTransposeRhs());
  Type ones = value ? elementOf(*value) : b.getF32Type();
  Factors factors =
      matrix.leaves.empty()
          ? Factors{View(createOnes(b, {weights, kRows}, ones)),
                    View(createOnes(b, {weights, kColumns}, ones))}
          : joinProducts(b, matrix, extents, backend);
  llvm::erase_if(matrices, [&](Operation *op) {
    return llvm::is_contained(factors.small, op);
  });
  for (Operation *small : factors.small)
    small->setAttr(kBlockAttr, b.getUnitAttr());
  if (llvm::Error error =
          checkCaptures(matrix.code.getCaptures(), factors.products))
    return error;
  if (!value)
    value = View(
        createOnes(b, {weights, kColumns}, elementOf(factors.key), kIdleWidth));
  SmallVector<Value> inputs = factors.inputs;
  inputs.push_back(value->tensor);
  llvm::append_range(inputs, matrix.code.getCaptures());
  unifyTypes(b, factors.query, factors.key, *value);

  auto op = AttentionOp::create(b, factors.query.tensor, factors.key.tensor,
                                value->tensor, createOutputs(b, head));
  op.getCapturesMutable().assign(matrix.code.getCaptures());
  op.setScale(APFloat(factors.scale));
  op.setUnnormalized(!head.isNormalized);
  op.setQueryLayoutAttr(factors.query.getLayoutAttr());
  op.setKeyLayoutAttr(factors.key.getLayoutAttr());
  op.setValueLayoutAttr(value->getLayoutAttr());
  if (head.output)
    op.setOutputLayoutAttr(head.output->getLayoutAttr());
  if (factors.segments.size() > 1)
    op.setSegments(ArrayRef(factors.segments));
  if (matrix.leaves.size() == 1 && !matrix.leaves.front().isTransposed &&
      !matrix.leaves.front().isMoved)
    dots = cast<MatmulOp>(matrix.leaves.front().op);

  // A recurrence looks for a multiple of the product, even if that is 1.
  Expr score = matrix.element;
  if (matrix.leaves.empty() && !head.isNormalized)
    score = score * matrix.code.getArgument();
  YieldOp::create(score.builder(), score.value());
  op.getScore().takeBody(matrix.region);
  sortTopologically(&op.getScore().front());
  widenFloats(op.getScore(), b.getF32Type());
  simplifyRegions(op);
  if (testsTie(op, matrices)) {
    op.erase();
    return refuse(Obstacle::Tie);
  }
  addUpSegments(op);
  recordSources(op, head.replaced, inputs);
  return op;
}

/// Reads K and V in place if one table pages both.
static void readPages(AttentionOp op) {
  auto keys = op.getKey().getDefiningOp<PagedOp>();
  auto values = op.getValue().getDefiningOp<PagedOp>();
  if (!keys || !values || keys.getTable() != values.getTable() ||
      op.getKeyLayout() || op.getValueLayout() || op.getRank() != 4)
    return;
  // The table has a row for each sequence; one row does not broadcast.
  View output(op.getResult(0), op.getOutputLayoutAttr());
  if (keys.getType().getDimSize(0) == 1 && output[0].staticSize() != 1)
    return;
  View key = viewOf(keys.getCache()), value = viewOf(values.getCache());
  op.getPageTableMutable().assign(keys.getTable());
  op.getKeyMutable().assign(key.tensor);
  op.setKeyLayoutAttr(key.getLayoutAttr());
  op.getValueMutable().assign(value.tensor);
  op.setValueLayoutAttr(value.getLayoutAttr());
  op->setLoc(FusedLoc::get(op.getContext(),
                           {op.getLoc(), keys.getLoc(), values.getLoc()}));
}

/// A backward kernel may take less than a forward one.
static llvm::Error checkWidth(Operation *op, StringRef name, int64_t width,
                              const Backend &backend) {
  if (llvm::Error error = backend.checkWidth(name, width))
    return error;
  for (; op; op = op->getParentOp())
    if (op->hasAttr(kTrainedAttr))
      return backend.checkWidth(("d" + name).str(), width);
  return llvm::Error::success();
}

llvm::Expected<AttentionOp>
AttentionFactory::createForKeyLoop(Builder &b, const Head &head) {
  llvm::Expected<AttentionOp> op = create(b, head);
  for (Operation *matrix : matrices)
    matrix->setAttr(kScoresAttr, b.getUnitAttr());
  if (!op)
    return op;
  for (const auto &[view, name] :
       {std::pair(queryOf(*op), "Q"), {keyOf(*op), "K"}, {valueOf(*op), "V"}})
    if (llvm::Error error =
            checkWidth(*op, name, view[kColumns].staticSize(), backend)) {
      op->erase();
      return refuse(Obstacle::BeyondTarget, toString(std::move(error)));
    }
  readPages(*op);
  return op;
}

} // namespace attn
