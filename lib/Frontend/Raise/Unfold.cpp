// Exporters fold batch and heads into one dimension for a product, and unfold
// them again for a mask. Here an op beside such a reshape takes the unfolded
// form, which moves the reshape one op on, until it meets its opposite.

#include "dialect/GradientOps.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Frontend/Raise/Scores.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

/// The sizes that each dimension, or loop, is cut into. None if it stays whole.
using Cuts = SmallVector<SmallVector<OpFoldResult>>;

/// Each rewrite raises a rank, so this ends them.
static constexpr size_t kMaxRank = 6;

static SmallVector<ReassociationIndices> getGroups(const Cuts &cuts) {
  SmallVector<ReassociationIndices> groups;
  int64_t next = 0;
  for (ArrayRef<OpFoldResult> parts : cuts) {
    int64_t first =
        std::exchange(next, next + std::max<int64_t>(parts.size(), 1));
    groups.emplace_back(llvm::to_vector(llvm::seq(first, next)));
  }
  return groups;
}

static Value cut(Builder &b, Value tensor, const Cuts &cuts) {
  if (!isa<TensorType>(tensor.getType()))
    return tensor;
  SmallVector<OpFoldResult> sizes;
  for (auto [i, parts] : llvm::enumerate(cuts)) {
    if (parts.empty())
      sizes.push_back(tensor::getMixedSize(b, b.getLoc(), tensor, i));
    sizes.append(parts);
  }
  return expand(b, tensor, getGroups(cuts), sizes);
}

static Value unfoldTranspose(Builder &b, linalg::TransposeOp op,
                             const Cuts &cuts) {
  Cuts before =
      applyPermutation(cuts, invertPermutationVector(op.getPermutation()));
  SmallVector<int64_t> permutation;
  for (const ReassociationIndices &group :
       applyPermutation(getGroups(before), op.getPermutation()))
    permutation.append(group);
  return transpose(b, cut(b, op.getInput(), before), permutation);
}

static Value unfoldGeneric(Builder &b, linalg::GenericOp op, const Cuts &cuts) {
  Cuts loops(op.getNumLoops());
  for (auto [i, parts] : llvm::enumerate(cuts))
    if (!parts.empty())
      loops[op.getIndexingMapsArray().back().getDimPosition(i)] = parts;
  SmallVector<ReassociationIndices> groups = getGroups(loops);
  unsigned rank = groups.back().back() + 1;

  SmallVector<Value> operands;
  SmallVector<AffineMap> maps;
  for (auto [operand, map] :
       llvm::zip_equal(op->getOperands(), op.getIndexingMapsArray())) {
    Cuts own;
    SmallVector<AffineExpr> indices;
    for (AffineExpr index : map.getResults()) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      own.push_back(loop ? loops[loop.getPosition()] : Cuts::value_type());
      if (!loop)
        indices.push_back(index);
      else
        for (int64_t part : groups[loop.getPosition()])
          indices.push_back(b.getAffineDimExpr(part));
    }
    operands.push_back(cut(b, operand, own));
    maps.push_back(AffineMap::get(rank, 0, indices, b.getContext()));
  }

  SmallVector<utils::IteratorType> kinds;
  for (auto [group, kind] : llvm::zip_equal(groups, op.getIteratorTypesArray()))
    kinds.append(group.size(), kind);
  auto result = linalg::GenericOp::create(
      b, operands.back().getType(), ArrayRef(operands).drop_back(),
      operands.back(), maps, kinds, [](OpBuilder &, Location, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(result.getBody());
  IRMapping values;
  values.map(op.getBody()->getArguments(), result.getBody()->getArguments());
  for (Operation &scalar : *op.getBody()) {
    auto index = dyn_cast<linalg::IndexOp>(scalar);
    if (!index) {
      b.clone(scalar, values);
      continue;
    }
    ArrayRef<int64_t> parts = groups[index.getDim()];
    Expr position = loopIndex(b, parts.front());
    for (size_t i = 1; i < parts.size(); ++i) {
      Expr size(b, getValueOrCreateConstantIndexOp(b, b.getLoc(),
                                                   loops[index.getDim()][i]));
      position = position * size;
      position = position + loopIndex(b, parts[i]);
    }
    values.map(index.getResult(), position.value());
  }
  return result.getResult(0);
}

static Value unfoldProduct(Builder &b, MatmulOp op, const Cuts &cuts) {
  auto cutsOf = [&](Value operand) {
    ArrayRef<int64_t> shape = shapeOf(operand);
    Cuts own(ArrayRef(cuts).take_back(shape.size()));
    for (auto [parts, size] : llvm::zip_equal(own, shape))
      if (size == 1)
        llvm::fill(parts, b.getIndexAttr(1));
    return own;
  };
  // Rows that are cut become batch dimensions, over which `rhs` broadcasts.
  Cuts right = cutsOf(op.getRhs());
  auto &first = atRows(right);
  if (!first.empty()) {
    llvm::fill(first, b.getIndexAttr(1));
    first.back() =
        tensor::getMixedSize(b, b.getLoc(), op.getRhs(), right.size() - 2);
  }
  Value lhs = cut(b, op.getLhs(), cutsOf(op.getLhs()));
  return createInferred<MatmulOp>(b, getElementTypeOrSelf(op), lhs,
                                  cut(b, op.getRhs(), right),
                                  op.getTransposeRhs(), /*grouped=*/false);
}

/// Whether the op of `use` reduces only dimensions that were not joined.
static bool reducesOthers(OpOperand &use,
                          ArrayRef<ReassociationIndices> groups) {
  auto op = dyn_cast<linalg::GenericOp>(use.getOwner());
  if (!op || op.getNumResults() != 1 || op.getNumDpsInputs() != 1 ||
      !op.isDpsInput(&use) || !hasPlainMaps(op))
    return false;
  for (auto [index, group] :
       llvm::zip_equal(op.getMatchingIndexingMap(&use).getResults(), groups))
    if (group.size() > 1 &&
        !op.getIndexingMapsArray().back().getResultPosition(index))
      return false;
  return true;
}

/// Products and softmaxes need their last dimension whole. Where there are as
/// many queries as keys, the rows are tokens too: cut into the lines of a grid,
/// they would only make small tiles.
static bool canCut(Operation *op, ArrayRef<ReassociationIndices> groups,
                   Value fine, FunctionSizes &sizes) {
  if (isa<MatmulOp, SoftmaxOp, DropoutOp>(op) && groups.back().size() > 1)
    return false;
  auto product = dyn_cast<MatmulOp>(op);
  if (!product)
    return true;
  Value scores =
      isMadeOfScores(product.getLhs()) ? product.getLhs() : product.getResult();
  return isOfUnits(fine, atRows(groups)) ||
         sizes.of(Extent(scores, kRows)) != sizes.of(Extent(scores, kColumns));
}

static bool canUnfold(Operation *op) {
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return isPointwise(op) && hasPlainMaps(generic);
  if (auto product = dyn_cast<MatmulOp>(op))
    return !product.getGrouped();
  if (auto softmax = dyn_cast<SoftmaxOp>(op))
    return !softmax.getSink();
  return isa<linalg::TransposeOp, DropoutOp>(op) || isUniform(op) ||
         isElementwiseOnTensors(op);
}

/// The result of `op` with its dimensions cut, computed from operands that are.
static Value unfold(Builder &b, Operation *op, const Cuts &cuts) {
  b.setLoc(op->getLoc());
  if (auto transposition = dyn_cast<linalg::TransposeOp>(op))
    return unfoldTranspose(b, transposition, cuts);
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return unfoldGeneric(b, generic, cuts);
  if (auto product = dyn_cast<MatmulOp>(op))
    return unfoldProduct(b, product, cuts);
  SmallVector<Value> operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return cut(b, operand, cuts); });
  Value model = isa<Pointwise>(op) ? operands.front() : operands.back();
  Type type = cast<ShapedType>(model.getType())
                  .clone(getElementTypeOrSelf(op->getResult(0)));
  return clone(b, op, type, operands)->getResult(0);
}

static Cuts getCuts(ArrayRef<ReassociationIndices> groups,
                    ArrayRef<OpFoldResult> sizes) {
  Cuts cuts;
  for (const ReassociationIndices &group : groups)
    cuts.emplace_back(
        sizes.slice(group.front(), group.size() > 1 ? group.size() : 0));
  return cuts;
}

static bool isReadOnlyBy(Value tensor, Operation *reader) {
  return llvm::all_of(tensor.getUses(), [&](OpOperand &use) {
    auto op = dyn_cast<linalg::LinalgOp>(use.getOwner());
    return use.getOwner() == reader || isa<tensor::DimOp>(use.getOwner()) ||
           (op && !op.payloadUsesValueFromOperand(&use));
  });
}

/// expand(f(x)) = f(expand(x))
static LogicalResult hoistExpand(tensor::ExpandShapeOp op,
                                 PatternRewriter &rewriter, Builder &b,
                                 FunctionSizes &sizes) {
  Operation *producer = op.getSrc().getDefiningOp();
  SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
  if (!producer || groups.empty() || !canUnfold(producer) ||
      op.getStaticOutputShape().size() > kMaxRank ||
      !isReadOnlyBy(op.getSrc(), op))
    return rewriter.notifyMatchFailure(
        op, "its source has other readers, or an op that cannot be unfolded");
  // Other rewrites see through units, but the output's layout must not lie
  // behind them.
  if (isOfUnits(op, groups) && !isa<MatmulOp>(producer))
    return rewriter.notifyMatchFailure(op, "it only adds units");
  if (!canCut(producer, groups, op, sizes) ||
      (!isa<linalg::TransposeOp>(producer) && !isMadeOfScores(op.getSrc())))
    return rewriter.notifyMatchFailure(
        op, "it cuts tokens that must stay whole, or its source is not scores");
  Value result = unfold(b, producer, getCuts(groups, op.getMixedOutputShape()));
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

/// The cuts of the result of `use`'s op, given those of the operand.
static Cuts followCuts(OpOperand &use, const Cuts &cuts) {
  Operation *user = use.getOwner();
  Cuts result(cast<ShapedType>(user->getResult(0).getType()).getRank());
  auto op = dyn_cast<linalg::LinalgOp>(user);
  if (!op) {
    llvm::copy(cuts, result.end() - cuts.size());
    return result;
  }
  for (auto [index, parts] :
       llvm::zip_equal(op.getMatchingIndexingMap(&use).getResults(), cuts))
    if (std::optional<unsigned> i =
            op.getIndexingMapsArray().back().getResultPosition(index))
      result[*i] = parts;
  return result;
}

/// f(collapse(x)) = collapse(f(x))
static LogicalResult sinkCollapse(tensor::CollapseShapeOp op,
                                  PatternRewriter &rewriter, Builder &b,
                                  FunctionSizes &sizes) {
  SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
  if (isOfUnits(op.getSrc(), groups) || !isMadeOfScores(op.getSrc()))
    return rewriter.notifyMatchFailure(
        op, "it only drops units, or its source is not scores");
  for (OpOperand &use : op->getUses()) {
    Operation *user = use.getOwner();
    if (!(canUnfold(user) || reducesOthers(use, groups)) ||
        (isa<MatmulOp>(user) && use.getOperandNumber() != 0) ||
        !canCut(user, groups, op.getSrc(), sizes))
      continue;
    Value old = user->getResult(0);
    if (loopsOf(old).size() + loopsOf(op.getSrc()).size() - groups.size() >
        kMaxRank)
      continue;
    b.setInsertionPoint(user);
    Cuts cuts = followCuts(
        use,
        getCuts(groups, tensor::getMixedSizes(b, b.getLoc(), op.getSrc())));
    Value result = tensor::CollapseShapeOp::create(b, unfold(b, user, cuts),
                                                   getGroups(cuts));
    rewriter.replaceOp(user, castTo(b, result, old.getType()));
    return success();
  }
  return rewriter.notifyMatchFailure(op, "no user can be unfolded");
}

void addUnfoldingRewrites(Rewrites &rewrites) {
  rewrites.add("hoist-expand", hoistExpand);
  rewrites.add("sink-collapse", sinkCollapse);
}

} // namespace attn
