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

/// The uses of the matrices that fused ops compute for themselves, and of what
/// is made of those for each query and key, short of a returned matrix.
static SmallVector<OpOperand *> findUsesOfMatrices(ModuleOp module) {
  auto isMatrix = [](Operation *op) {
    return (movesScores(op) || isa<SoftmaxOp>(op) ||
            op->hasAttr(kScoresAttr)) &&
           llvm::none_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>);
  };
  SetVector<Operation *> matrices;
  module.walk([&](Operation *op) {
    if ((op->hasAttr(kScoresAttr) || isa<DecayOp>(op)) && isMatrix(op) &&
        matrices.insert(op))
      matrices.insert_range(llvm::make_filter_range(
          findBelow(op->getResult(0), isMatrix), isMatrix));
  });
  SmallVector<OpOperand *> uses;
  for (Operation *matrix : matrices)
    llvm::append_range(uses, llvm::make_pointer_range(matrix->getUses()));
  return uses;
}

namespace {

class ReductionFuser {
public:
  explicit ReductionFuser(const Backend &backend) : factory(backend) {}

  /// Whether the user of `matrix` is a reduction that was tried just now.
  bool fuse(OpOperand &matrix);

private:
  llvm::Error fuse(LogSumExpOp op);
  Value sumWeights(Builder &b, Value terms);
  llvm::Error fuse(Fold fold, const Fold::Axes &axes, Spelling spelling);

  AttentionFactory factory;
  DenseSet<Operation *> tried;
  MatchLog log{"attn-fuse"};
};

struct FuseReductionsPass : impl::FuseReductionsPassBase<FuseReductionsPass> {
  void runOnOperation() override;
};

} // namespace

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
  return weights.isLinear() && fuseMixture(factory, product, weights) ? sums
                                                                      : Value();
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

bool ReductionFuser::fuse(OpOperand &matrix) {
  Operation *user = matrix.getOwner();
  if (user->use_empty() || user->hasAttr(kScoresAttr) || tried.contains(user) ||
      shapeOf(matrix.get()).size() < 2)
    return false;
  auto logSumExp = dyn_cast<LogSumExpOp>(user);
  std::optional<Fold> fold = Fold::match(user);
  std::optional<Fold::Axes> axes = fold ? fold->findRows(matrix) : std::nullopt;
  std::optional<Spelling> spelling =
      axes ? findSpelling(fold->combiner) : std::nullopt;
  if (fold && !spelling)
    log.note(user->getLoc(), "reduction",
             "it is no sum or maximum of floats along the queries or the keys");
  if (!logSumExp && !spelling)
    return false;
  tried.insert(user);
  if (llvm::Error error =
          logSumExp ? fuse(logSumExp) : fuse(*fold, *axes, *spelling))
    log.note(user->getLoc(), "reduction", toString(std::move(error)));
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
  while (llvm::any_of(findUsesOfMatrices(getOperation()),
                      [&](OpOperand *use) { return fuser.fuse(*use); }))
    changed = true;
  if (changed)
    resolveSizes(scope);
}

} // namespace attn
