#include "lib/Fusion/MatrixCode.h"

#include "lib/Analysis/Reach.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Emit/MapTensors.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace attn {

static constexpr int64_t kMaxUnrolledTerms = 128;

/// The maximum and the sum stay apart: a log-sum-exp would round the sum away
/// in a row that a mask of −10⁹ covers.
static Value spell(SoftmaxOp op) {
  Builder b(op.getLoc(), op);
  Indexed scores = whole(op.getInput());
  Loops rows(ArrayRef(scores.loops).drop_back());
  Exprs sizes = sizesOf(b, op.getInput());
  Type wide = getComputeType(op);
  auto emptyRows = [&] {
    return createEmpty(b, RankedTensorType::get(shapeOf(op).drop_back(), wide),
                       ArrayRef(sizes).drop_back());
  };
  auto fillRows = [&](double number) {
    return whole(linalg::FillOp::create(b, constant(b, wide, number).value(),
                                        emptyRows())
                     .getResult(0));
  };
  auto maximum = [&](Expr x, Expr y) {
    return Expr(b, arith::MaximumFOp::create(b, x.to(wide), y));
  };
  // A sink is one more score, which starts both reductions.
  auto start = [&](double number, SmallVector<Indexed> inputs, auto body) {
    if (!op.getSink())
      return fillRows(number);
    inputs.emplace_back(op.getSink(), ArrayRef(rows).drop_back());
    return whole(mapTensors(b, inputs, whole(emptyRows()), body));
  };
  using Elements = ArrayRef<Expr>;

  Value highest = mapTensors(
      b, scores,
      start(-INFINITY, {}, [&](Elements x) { return x[0].to(wide); }),
      [&](Elements x) { return maximum(x[0], x[1]); });
  auto power = [&](Expr shift, Expr score) {
    return exp(score.to(wide) - select(equal(shift, -INFINITY), 0, shift));
  };
  Value sum = mapTensors(
      b, {whole(highest), scores},
      start(0, {whole(highest)}, [&](Elements x) { return power(x[0], x[1]); }),
      [&](Elements x) { return x[2] + power(x[0], x[1]); });
  return mapTensors(b, {whole(highest), scores, whole(sum)},
                    whole(createEmpty(b, op.getType(), sizes)),
                    [&](Elements x) {
                      Expr share = select(equal(x[2], 0), 0, 1 / x[2]);
                      return (power(x[0], x[1]) * share).to(x[3].type());
                    });
}

/// A slice from 0 on keeps the coordinates, but a kernel would take its sizes
/// from the whole of Q and K.
static bool slicesScores(Operation *op) {
  return isa<tensor::ExtractSliceOp>(op) &&
         llvm::any_of(findAbove(op->getOperand(0), isPointwise),
                      llvm::IsaPred<MatmulOp, SoftmaxOp>);
}

MatrixCode::MatrixCode(Builder &outer, Value matrix, unsigned rank,
                       ArrayRef<int64_t> shape, SpelledSoftmaxes *spelled)
    : code(outer, region, /*dots=*/Value(), rank), outer(outer), shape(shape),
      spelled(spelled) {
  code.inlines = std::not_fn(slicesScores);
  code.supplies = [this](Operation *op, Point at) { return supply(op, at); };
  element = code.elementOf(matrix, code.getCoordinates()).toF32();
}

bool MatrixCode::isAt(Value matrix, Point point, bool isTransposed) const {
  if (point.size() < 2 || point.size() > code.getCoordinates().size())
    return false;
  Exprs wanted(code.getCoordinates().take_back(point.size()));
  // Only a batch dimension may be broadcast.
  SmallVector<int64_t> sizes(point.size() - 2, 1);
  llvm::append_range(sizes, shape.take_back(2));
  if (isTransposed) {
    std::swap(atRows(wanted), atColumns(wanted));
    std::swap(atRows(sizes), atColumns(sizes));
  }
  for (auto [own, size, index, coordinate] :
       llvm::zip_equal(shapeOf(matrix), sizes, point, wanted))
    if (own == 1 ? size != 1 : index.value() != coordinate.value())
      return false;
  return true;
}

bool MatrixCode::spansMatrix(Point point) const {
  return llvm::all_of(code.getCoordinates().take_back(2), [&](Value axis) {
    return llvm::is_contained(unwrap(point), axis);
  });
}

/// A short reduction for each query and key, such as a distance, term by term.
std::optional<Expr> MatrixCode::unroll(Operation *op, Point point) {
  std::optional<Fold> fold = Fold::match(op);
  if (!fold || !spansMatrix(point) || fold->op.getNumReductionLoops() != 1)
    return std::nullopt;
  SmallVector<unsigned> reduced;
  fold->op.getReductionDims(reduced);
  int64_t count = fold->op.getStaticLoopRanges()[reduced.front()];
  auto isStored = [&](OpOperand *input) {
    Operation *producer = input->get().getDefiningOp();
    return fold->op.getRank(input) > std::ssize(point) &&
           (!producer || !isPointwise(producer));
  };
  if (ShapedType::isDynamic(count) ||
      count > (linalg::isaContractionOpInterface(fold->op)
                   ? kMaxUnrolledProduct
                   : kMaxUnrolledTerms) ||
      llvm::any_of(fold->op.getDpsInputOperands(), isStored))
    return std::nullopt;

  Fold::Axes axes(fold->op.getIndexingMapsArray().back().getResults());
  axes.push_back(outer.getAffineDimExpr(reduced.front()));
  Value terms = fold->createTerms(outer, axes);
  Expr total = code.elementOf(fold->op.getDpsInits().front(), point);
  llvm::SaveAndRestore guard(isUnrolling, true);
  for (int64_t i : llvm::seq(count)) {
    Exprs at(point);
    at.push_back(code.scalar(outer.getIndexAttr(i)));
    total = fold->combine(total, code.elementOf(terms, at));
  }
  passed.push_back(op);
  return total;
}

std::optional<Expr> MatrixCode::supply(Operation *op, Point point) {
  if (op->getNumResults() != 1)
    return std::nullopt;
  Value result = op->getResult(0);
  // What is made for each token would be made again for each score.
  auto isToken = [&](Value index) {
    return llvm::is_contained(unwrap(code.getCoordinates().take_back(2)),
                              index);
  };
  if (isUnrolling && llvm::count_if(point, isToken) == 1 && !getViewed(op))
    return code.read(result, point);
  if (!isa<MatmulOp, SoftmaxOp>(op))
    return unroll(op, point);

  bool isTransposed = !isAt(result, point, /*isTransposed=*/false);
  if (isTransposed && !isAt(result, point, /*isTransposed=*/true)) {
    // Relative positions gather from a product that is as large as the scores.
    if (llvm::all_of(shapeOf(result).take_back(2), ShapedType::isDynamic) &&
        point.back().value().getDefiningOp() && !point.back().asConstant())
      passed.push_back(op);
    return std::nullopt;
  }
  if (auto softmax = dyn_cast<SoftmaxOp>(op); softmax && spelled) {
    passed.push_back(op);
    Value &plain = (*spelled)[softmax];
    plain = plain ? plain : spell(softmax);
    return code.elementOf(Value(plain), point);
  }
  Builder &b = code.getArgument().builder();
  Value standIn = UnrealizedConversionCastOp::create(
                      b, getElementTypeOrSelf(result), ValueRange())
                      .getResult(0);
  leaves.push_back({op, isTransposed, Exprs(point), standIn});
  return Expr(b, standIn);
}

bool MatrixCode::readsMatrix() {
  RegionValues values(region, /*hasScore=*/true, code.getCoordinates().size(),
                      code.getCaptures());
  return llvm::any_of(region.getOps<ReadOp>(), [&](ReadOp read) {
    auto countUsers = [&](ArrayRef<Value> axes) {
      return llvm::count_if(read.getIndices(), [&](Value index) {
        return llvm::any_of(axes,
                            [&](Value x) { return values.uses(index, x); });
      });
    };
    Value query = values.getQuery(), key = values.getKey();
    return isa<FloatType>(read.getType()) && countUsers(query) > 0 &&
           countUsers(key) > 0 && countUsers({query, key}) > 1;
  });
}

} // namespace attn
