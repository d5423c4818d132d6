// Computes the sums, maxima and log-sum-exps of rows of scores in attentions,
// so that a normaliser of any shape needs no stored matrix.

#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "lib/Analysis/MatchLog.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/FuseSoftmax.h"
#include "lib/Fusion/PeelMasks.h"
#include "lib/Fusion/PeelZeros.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Analysis/TopologicalSortUtils.h"

namespace attn {
#define GEN_PASS_DEF_FUSEREDUCTIONSPASS
#include "attn/Passes.h.inc"

using namespace mlir;

namespace {

/// A combiner in terms of the kernels' two: what is done to each term first,
/// and to the result afterwards.
struct Spelling {
  RowReduction reduction;
  Expr (*before)(Expr);
  Expr (*after)(Expr) = [](Expr x) { return x; };
};

} // namespace

static std::optional<Spelling> findSpelling(Operation *combiner) {
  constexpr RowReduction max = RowReduction::Max;
  auto same = [](Expr x) { return x.toF32(); };
  auto negated = [](Expr x) { return -x.toF32(); };
  Type type = combiner->getResult(0).getType();
  if (type.isF64())
    return std::nullopt;
  if (isa<arith::AddFOp>(combiner))
    return Spelling{RowReduction::Sum, same};
  if (isa<arith::MaximumFOp>(combiner))
    return Spelling{max, same};
  if (isa<arith::MinimumFOp>(combiner))
    return Spelling{max, negated, negated};
  if (isa<arith::MaxNumFOp>(combiner))
    return Spelling{max,
                    [](Expr x) { return attn::max(x.toF32(), -INFINITY); }};
  if (isa<arith::MinNumFOp>(combiner))
    return Spelling{
        max, [](Expr x) { return attn::max(-x.toF32(), -INFINITY); }, negated};
  if (isa<arith::OrIOp>(combiner) && type.isInteger(1))
    return Spelling{RowReduction::Sum, same, [](Expr x) { return x > 0; }};
  if (isa<arith::AndIOp>(combiner) && type.isInteger(1))
    return Spelling{RowReduction::Sum, [](Expr x) { return (!x).toF32(); },
                    [](Expr x) { return equal(x, 0); }};
  return std::nullopt;
}

/// An attention of the same products that does not need what `reduced` makes,
/// nor the other way round.
static AttentionOp findSibling(AttentionOp op, Value reduced) {
  for (Operation *user : op.getQuery().getUsers())
    if (auto other = dyn_cast<AttentionOp>(user);
        other && other != op && other->getBlock() == op->getBlock() &&
        other.getUnnormalized() && other.getNumResults() == 1 &&
        other.getEpilogue().empty() && !other.getOutputLayout() &&
        !other.getSegments() && !op.getSegments() && !other.getPageTable() &&
        queryOf(other) == queryOf(op) && keyOf(other) == keyOf(op) &&
        shapeOf(other.getResult(0)).drop_back() == shapeOf(op.getResult(1)) &&
        !findDependents(reduced).contains(other) &&
        !findDependents(other.getResult(0)).contains(op))
      return other;
  return {};
}

/// Makes `op`, which has only a score region, do the work of `other` too.
static void absorb(AttentionOp op, AttentionOp other) {
  Builder b(op.getLoc(), op.getContext());
  if (op.getScore().empty())
    addIdentityBody(b, op.getScore());
  Operation *yield = op.getScore().front().getTerminator();
  b.setInsertionPoint(yield);
  auto copy = [&](Region &region, ValueRange leading) {
    return Expr(b, copyInto(b, op, leading, region, other.getCaptures(),
                            region.front().back().getOperand(0)));
  };
  Expr weight(b, op.getScore().getArgument(0));
  if (other.getScale() != op.getScale())
    weight = weight * (other.getScale() / op.getScale()).convertToDouble();
  if (!other.getScore().empty())
    weight = copy(other.getScore(), weight.value());
  // peelZeros takes out again what both have in common.
  if (!other.getMask().empty())
    weight = select(copy(other.getMask(), {}), weight, 0);
  yield->insertOperands(0, weight.value());

  op.getValueMutable().assign(other.getValue());
  op.setValueLayoutAttr(other.getValueLayoutAttr());
  op.getOutputsMutable()[0].assign(other.getOutputs()[0]);
  op.getResult(0).setType(other.getResult(0).getType());
  op->setLoc(FusedLoc::get(op.getContext(), {other.getLoc(), op.getLoc()}));
  other.getResult(0).replaceAllUsesWith(op.getResult(0));
  other.erase();
  simplifyRegions(op);
}

namespace {

/// A reduction along the queries or the keys of a matrix.
struct RowFold {
  static std::optional<RowFold> match(OpOperand &matrix) {
    std::optional<Fold> fold = Fold::match(matrix.getOwner());
    auto axes = fold ? fold->findRows(matrix) : std::nullopt;
    auto spelling = axes ? findSpelling(fold->combiner) : std::nullopt;
    return spelling ? std::optional(RowFold{*fold, *axes, *spelling})
                    : std::nullopt;
  }

  Fold fold;
  Fold::Axes axes;
  Spelling spelling;
};

class ReductionFuser {
public:
  explicit ReductionFuser(const Backend &backend) : factory(backend) {}

  /// Tries the last reduction that is left, if there is one.
  bool fuseNext(ModuleOp module);

private:
  OpOperand *findNext(ModuleOp module);
  llvm::Error fuse(LogSumExpOp op);
  llvm::Error fuse(Fold fold, const Fold::Axes &axes, Spelling spelling);
  Value sumWeights(Builder &b, Value terms);

  AttentionFactory factory;
  DenseSet<Operation *> refused;
  MatchLog log{"attn-fuse"};
};

struct FuseReductionsPass : impl::FuseReductionsPassBase<FuseReductionsPass> {
  void runOnOperation() override;
};

} // namespace

/// A matrix that is stored anyway keeps its reductions. That is cheaper, and
/// its maximum is then one of its very elements, whatever is done with that.
OpOperand *ReductionFuser::findNext(ModuleOp module) {
  auto isMatrix = [](Operation *op) {
    return movesScores(op) || isa<SoftmaxOp>(op) || op->hasAttr(kScoresAttr);
  };
  DenseMap<Operation *, OpOperand *> reductions;
  DenseSet<Operation *> ofStored;
  module.walk([&](Operation *source) {
    if (!source->hasAttr(kScoresAttr) && !isa<DecayOp>(source))
      return;
    SetVector<Operation *> below = findBelow(source->getResult(0), isMatrix);
    for (Operation *user : below) {
      if (isMatrix(user) || isa<tensor::DimOp>(user) || isOpTriviallyDead(user))
        continue;
      auto *use = llvm::find_if(user->getOpOperands(), [&](OpOperand &operand) {
        Operation *matrix = operand.get().getDefiningOp();
        return (matrix == source || below.contains(matrix)) &&
               (isa<LogSumExpOp>(user) ? shapeOf(operand.get()).size() > 1
                                       : RowFold::match(operand).has_value());
      });
      if (use != user->getOpOperands().end() && !refused.contains(user)) {
        reductions[user] = use;
      } else {
        log.note(user->getLoc(), "reduction", "this needs a whole matrix");
        ofStored.insert_range(below);
      }
    }
  });
  OpOperand *last = nullptr;
  module.walk([&](Operation *op) {
    if (reductions.contains(op) && !ofStored.contains(op))
      last = reductions[op];
  });
  return last;
}

llvm::Error ReductionFuser::fuse(LogSumExpOp reduction) {
  Builder b(reduction.getLoc(), reduction);
  llvm::Expected<AttentionOp> op =
      factory.createForKeyLoop(b, {.scores = reduction.getInput(),
                                   .replaced = reduction,
                                   .isNormalized = true,
                                   .hasRowResult = true});
  if (!op)
    return op.takeError();
  peelMask(*op);
  absorbScale(*op);
  simplifyRegions(*op);
  reduction.replaceAllUsesWith(
      convertFloats(b, op->getResult(1), getElementTypeOrSelf(reduction)));
  emitRemark(op->getLoc())
      << "takes the rows' log-sum-exps in a pass of its own";
  return llvm::Error::success();
}

/// A sum of a softmax's weights times anything is a product with ones, which
/// takes one pass where spelling the softmax out takes three. May be null.
Value ReductionFuser::sumWeights(Builder &b, Value terms) {
  SetVector<Operation *> above = findAbove(terms, [](Operation *op) {
    return isPointwise(op) || isa<SoftmaxOp>(op);
  });
  const auto *dots = llvm::find_if(above, llvm::IsaPred<MatmulOp>);
  if (dots == above.end() || llvm::none_of(above, llvm::IsaPred<SoftmaxOp>))
    return {};
  Value ones = createOnes(b, {terms, kColumns},
                          getElementTypeOrSelf((*dots)->getOperand(0)));
  auto product = createInferred<MatmulOp>(b, b.getF32Type(), terms, ones);
  // This use follows the product to what replaces it.
  auto sums = tensor::CastOp::create(b, product.getType(), product);
  Builder before(b.getLoc(), product);
  SplitWeights weights(before, product);
  if (weights.isLinear() && fuseMixture(factory, product, weights))
    return sums;
  sums.erase();
  return {};
}

llvm::Error ReductionFuser::fuse(Fold fold, const Fold::Axes &axes,
                                 Spelling spelling) {
  Builder b(fold.op.getLoc(), fold.op);
  Value terms = fold.createTerms(b, axes, spelling.before);
  if (Value sums = spelling.reduction == RowReduction::Sum
                       ? sumWeights(b, terms)
                       : Value()) {
    fold.replace(b, axes, sums, spelling.after);
    return llvm::Error::success();
  }
  llvm::Expected<AttentionOp> op = factory.createForKeyLoop(
      b, {.scores = terms, .replaced = terms, .hasRowResult = true});
  if (!op)
    return op.takeError();
  op->setReduction(spelling.reduction);
  fold.replace(b, axes, op->getResult(1), spelling.after);

  absorbScale(*op);
  AttentionOp sibling = findSibling(*op, op->getResult(1));
  bool sharesPass = sibling != nullptr;
  if (sibling) {
    absorb(*op, sibling);
    sortTopologically(b.getInsertionBlock());
  }
  peelZeros(*op);
  absorbScale(*op);
  simplifyRegions(*op);
  emitRemark(op->getLoc())
      << "takes the rows' "
      << (spelling.reduction == RowReduction::Sum ? "sums" : "maxima")
      << (sharesPass ? " in the same pass" : " in a pass of its own");
  return llvm::Error::success();
}

bool ReductionFuser::fuseNext(ModuleOp module) {
  OpOperand *matrix = findNext(module);
  if (!matrix)
    return false;
  Operation *user = matrix->getOwner();
  std::optional<RowFold> row = RowFold::match(*matrix);
  if (llvm::Error error = row ? fuse(row->fold, row->axes, row->spelling)
                              : fuse(cast<LogSumExpOp>(user))) {
    refused.insert(user);
    log.note(user->getLoc(), "reduction", toString(std::move(error)));
  }
  return true;
}

void FuseReductionsPass::runOnOperation() {
  std::unique_ptr<Backend> backend = Backend::of(getOperation());
  if (!backend)
    return signalPassFailure();
  Scope scope(getOperation());
  ReductionFuser fuser(*backend);
  // A reduction that reads a softmax spells it out, which makes two more.
  bool changed = false;
  while (fuser.fuseNext(getOperation()))
    changed = true;
  if (changed)
    resolveSizes(scope);
}

} // namespace attn
