#include "lib/Fusion/MatrixCode.h"

#include "dialect/MapTensors.h"
#include "lib/Analysis/Reach.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace attn {

static constexpr int64_t kMaxUnrolledTerms = 256;
static constexpr size_t kMaxUnrolledOps = 2048, kMaxIndexOps = 64;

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

/// (i − n) + n is i, as where a slice is written back to its place.
static Expr cancelOffsets(Expr index) {
  llvm::SmallMapVector<Value, int64_t, 4> terms;
  int64_t offset = 0;
  SmallVector<std::pair<Value, int64_t>> open = {{index, 1}};
  for (size_t i = 0; i < open.size(); ++i) {
    auto [value, sign] = open[i];
    Operation *op = i < kMaxIndexOps ? value.getDefiningOp() : nullptr;
    if (std::optional<int64_t> number = getConstantIntValue(value))
      offset += sign * *number;
    else if (isa_and_present<arith::AddIOp, arith::SubIOp>(op))
      open.append({{op->getOperand(0), sign},
                   {op->getOperand(1), isa<arith::SubIOp>(op) ? -sign : sign}});
    else if (isa_and_present<arith::IndexCastOp>(op) &&
             (value.getType().isInteger(64) ||
              op->getOperand(0).getType().isInteger(64)))
      open.emplace_back(op->getOperand(0), sign);
    else
      terms[value] += sign;
  }
  terms.remove_if([](const auto &term) { return term.second == 0; });
  if (offset != 0 || terms.size() != 1 || terms.front().second != 1 ||
      !terms.front().first.getType().isIndex())
    return index;
  return {index.builder(), terms.front().first};
}

MatrixCode::MatrixCode(Builder &outer, Value matrix, unsigned rank,
                       ArrayRef<int64_t> shape, SpelledSoftmaxes *spelled)
    : code(outer, region, /*dots=*/Value(), rank), outer(outer), shape(shape),
      spelled(spelled) {
  code.opens = [](Value tensor) {
    return llvm::any_of(findAbove(tensor, movesScores),
                        llvm::IsaPred<MatmulOp, SoftmaxOp>);
  };
  code.supplies = [this](Operation *op, Point at) { return supply(op, at); };
  element = code.elementOf(matrix, code.getCoordinates()).toF32();
  isComplete = true;
}

bool MatrixCode::uses(Point indices, int64_t axis) {
  Point coordinates = code.getCoordinates();
  RegionValues values(region, /*scoreCount=*/1, coordinates.size(),
                      code.getCaptures());
  return llvm::any_of(indices, [&](Value index) {
    return values.uses(index, *(coordinates.end() + axis));
  });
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

std::optional<MatrixCode::Leaf> MatrixCode::findLeaf(Operation *op,
                                                     Point point) {
  for (bool isTransposed : {false, true})
    if (isAt(op->getResult(0), point, isTransposed))
      return Leaf{op, isTransposed, /*isMoved=*/code.isInPart(), Exprs(point)};
  auto follows = [&](Expr index, int64_t own, int64_t other) {
    return uses(index, own) && !uses(index, other);
  };
  if (point.size() < 2 || uses(batchOf(point), kRows) ||
      uses(batchOf(point), kColumns))
    return std::nullopt;
  for (auto [rows, columns] : {std::pair(kRows, kColumns), {kColumns, kRows}})
    if (follows(atRows(point), rows, columns) &&
        follows(atColumns(point), columns, rows))
      return Leaf{op, rows == kColumns, /*isMoved=*/true, Exprs(point)};
  return std::nullopt;
}

Expr MatrixCode::multiply(MatmulOp op, Point point) {
  llvm::SaveAndRestore guard(isUnrolling, true);
  Expr sum = code.scalar(outer.getF32FloatAttr(0));
  for (int64_t i : llvm::seq(atColumns(shapeOf(op.getLhs())))) {
    Exprs left(point), right(point);
    atColumns(left) = atRows(right) = code.scalar(outer.getIndexAttr(i));
    if (op.getTransposeRhs())
      std::swap(atRows(right), atColumns(right));
    Expr factor = code.elementOf(op.getLhs(), left).toF32();
    sum = sum + factor * code.elementOf(op.getRhs(), right).toF32();
  }
  return sum.to(getElementTypeOrSelf(op));
}

/// A short reduction for each query and key, such as a distance, term by term.
std::optional<Expr> MatrixCode::unroll(Operation *op, Point point) {
  auto product = dyn_cast<MatmulOp>(op);
  std::optional<Fold> fold = Fold::match(op);
  if ((!product && !fold) || !spansMatrix(point) ||
      region.front().getOperations().size() > kMaxUnrolledOps)
    return std::nullopt;
  auto isComputed = [](Value tensor) {
    return tensor.getDefiningOp() && isPointwise(tensor.getDefiningOp());
  };
  if (product) {
    // A small network, such as one of the distance between query and key.
    if (!spansMatrix(point.drop_back()) || !isComputed(product.getLhs()) ||
        product.getGrouped() || getComputeType(op).isF64() ||
        uint64_t(atColumns(shapeOf(product.getLhs()))) > kMaxUnrolledTerms)
      return std::nullopt;
    passed.push_back(op);
    return multiply(product, point);
  }

  if (fold->op.getNumReductionLoops() != 1)
    return std::nullopt;
  SmallVector<unsigned> reduced;
  fold->op.getReductionDims(reduced);
  int64_t count = fold->op.getStaticLoopRanges()[reduced.front()];
  auto isStored = [&](OpOperand *input) {
    return fold->op.getRank(input) > std::ssize(point) &&
           !isComputed(input->get());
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
  if (Exprs plain = llvm::map_to_vector<4>(point, cancelOffsets);
      unwrap(plain) != unwrap(point))
    return code.elementOf(result, plain);
  // What is made for each token would be made again for each score.
  if (isUnrolling && !getViewed(op) &&
      uses(point, kRows) != uses(point, kColumns))
    return code.read(result, point);
  if (isComplete)
    return std::nullopt;
  std::optional<Leaf> leaf =
      isa<MatmulOp, SoftmaxOp>(op) ? findLeaf(op, point) : std::nullopt;
  if (!leaf) {
    std::optional<Expr> sum = unroll(op, point);
    // Relative positions may gather from a product as large as the scores.
    if (!sum && isa<MatmulOp>(op) && spansMatrix(point) &&
        llvm::all_of(shapeOf(result).take_back(2), ShapedType::isDynamic))
      passed.push_back(op);
    return sum;
  }
  if (auto softmax = dyn_cast<SoftmaxOp>(op); softmax && spelled) {
    passed.push_back(op);
    Value &plain = (*spelled)[softmax];
    plain = plain ? plain : spell(softmax);
    return code.elementOf(Value(plain), point);
  }
  Builder &b = code.getArgument().builder();
  leaf->standIn = UnrealizedConversionCastOp::create(
                      b, getElementTypeOrSelf(result),
                      unwrap(code.getCoordinates().take_back(2)))
                      .getResult(0);
  leaves.push_back(*leaf);
  return Expr(b, leaf->standIn);
}

bool MatrixCode::readsMatrix() {
  return llvm::any_of(region.getOps<ReadOp>(), [&](ReadOp read) {
    Exprs indices = wrap(outer, read.getIndices());
    return isa<FloatType>(read.getType()) && spansMatrix(indices) &&
           llvm::count_if(indices, [&](Expr index) {
             return uses(index, kRows) || uses(index, kColumns);
           }) > 1;
  });
}

} // namespace attn
