// Replaces each (Q Kᵀ ⊙ D) V by an attn.linear_attention, if D is a causal
// exponential decay.

#include "dialect/RecurrenceOps.h"
#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/CreateAttention.h"
#include "lib/Fusion/Epilogue.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/PeelZeros.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/Retention/FindDecay.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Analysis/TopologicalSortUtils.h"

namespace attn {
#define GEN_PASS_DEF_FUSERETENTIONPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Whether `to` is computed from the result of `from`.
static bool reaches(Operation *from, Value to) {
  return findDependents(from->getResult(0)).contains(to.getDefiningOp());
}

namespace {

/// Fuses one product of weights and values.
class RetentionFuser {
public:
  RetentionFuser(MatmulOp product, Location place, const Backend &backend)
      : product(product), weights(product.getLhs()), backend(backend),
        b(place, product) {}

  /// Looks for a decay whose state fits the chip. If the product is still an
  /// attention without one, it leaves the reason there.
  bool match();
  void fuse();

private:
  void restoreDecay(MatmulOp scores);
  bool isOwnState(Value state, Value gamma);
  Value matchRead(double &readScale);
  void matchUpdate(double &keyScale);

  MatmulOp product;
  Value weights;
  const Backend &backend;
  Builder b;
  /// The quadratic form, which has no user.
  AttentionOp quadratic;
  std::optional<CausalDecay> decay;
  std::optional<ChunkShape> shape;
  /// Any of these may be null. Without `dots`, the weights are D alone.
  MatmulOp dots;
  ReadStateOp read;
  UpdateStateOp update;
};

} // namespace

/// A graph for exactly one token shows no decay, since that token has no age.
/// It gets the decay of its state, on scores whose sizes are left open.
void RetentionFuser::restoreDecay(MatmulOp scores) {
  SmallVector<int64_t> open(shapeOf(weights));
  if (atRows(open) != 1 || atColumns(open) != 1)
    return;
  auto unscaled = [](Value operand, bool transposed = false) {
    double ignored = 1;
    return viewOf(operand, transposed, &ignored);
  };
  Value gamma;
  for (ReadStateOp op : product->getBlock()->getOps<ReadStateOp>())
    if (unscaled(op.getQuery()) == unscaled(scores.getLhs()))
      gamma = op.getGamma();
  for (UpdateStateOp op : product->getBlock()->getOps<UpdateStateOp>())
    if (!gamma && unscaled(op.getKey()) ==
                      unscaled(scores.getRhs(), !scores.getTransposeRhs()))
      gamma = op.getGamma();
  if (!gamma)
    return;
  atRows(open) = atColumns(open) = ShapedType::kDynamic;
  weights = castTo(b, weights, product.getLhs().getType().clone(open));
  weights = DecayOp::create(b, weights, gamma, Alignment::TopLeft);
}

bool RetentionFuser::match() {
  if (auto scores = dyn_cast_if_present<MatmulOp>(findPlainScores(product)))
    restoreDecay(scores);
  AttentionFactory factory(backend);
  llvm::Expected<AttentionOp> op = factory.create(
      b, {.scores = weights, .replaced = product, .product = product});
  if (llvm::errorToBool(op.takeError()))
    return false;
  quadratic = *op;
  dots = factory.getDots();
  b.setInsertionPoint(quadratic);
  if (quadratic.getSegments() ||
      (!dots && !quadratic.getQuery().getDefiningOp<linalg::FillOp>()))
    return false;

  peelZeros(quadratic);
  shape = backend.chooseChunks(
      {.elementType = getElementTypeOrSelf(quadratic.getKey()),
       .keyWidth = keyOf(quadratic)[kColumns].staticSize(),
       .valueWidth = valueOf(quadratic)[kColumns].staticSize(),
       .gating = Gating::Constant});
  llvm::Expected<CausalDecay> found = CausalDecay::find(quadratic);
  if (found && shape) {
    decay = *found;
    return true;
  }
  Reason own(Obstacle::NoRecurrence, found ? "its state does not fit the chip"
                                           : toString(found.takeError()));
  // attn-find-recurrences knows more about a decay that is made of gates.
  Reason::of(product).value_or(own).leaveOn(product);
  return false;
}

/// Whether a state with this γ is the one that the kernel keeps.
bool RetentionFuser::isOwnState(Value state, Value gamma) {
  if (decay->hasOffset() || getElementTypeOrSelf(state).isF64() ||
      batchOf(shapeOf(state)) != batchOf(shapeOf(product)) ||
      product.getGrouped() || dots.getGrouped())
    return false;
  // The op's own γ passes through arithmetic that `hasBase` does not know.
  auto isDecayOp = [&](Operation *user) {
    auto op = dyn_cast<DecayOp>(user);
    return op && (op.getResult() == weights || reaches(op, weights)) &&
           reaches(dots, op) && op.getGamma() == gamma;
  };
  return decay->hasBase(gamma) ||
         (decay->isOnePower() && llvm::any_of(gamma.getUsers(), isDecayOp));
}

/// Finds product + read_state(Q). Returns that sum, or else the product.
Value RetentionFuser::matchRead(double &readScale) {
  SmallVector<OpOperand *> reads = findReads(product);
  auto sum = reads.size() == 1 ? dyn_cast<arith::AddFOp>(reads[0]->getOwner())
                               : nullptr;
  if (!sum || sum->getBlock() != product->getBlock() || !dots ||
      !decay->getDiagonal())
    return product;
  Value other = sum.getOperand(sum.getLhs() == product);
  double factor = 1;
  if (auto op = other.getDefiningOp<ScaleOp>();
      op && op.getConstant() &&
      tryScale(factor, op.getConstant()->convertToDouble()))
    other = op.getInput();
  auto op = other.getDefiningOp<ReadStateOp>();
  if (!op || !isOwnState(op.getState(), op.getGamma()) ||
      reaches(product, op) ||
      viewOf(op.getQuery(), /*transposed=*/false, &factor) !=
          queryOf(quadratic))
    return product;
  read = op;
  readScale = factor;
  return sum;
}

/// Finds an update_state(K, V) from the state that is read.
void RetentionFuser::matchUpdate(double &keyScale) {
  for (UpdateStateOp op : product->getBlock()->getOps<UpdateStateOp>()) {
    double factor = 1;
    if (dots && !op->use_empty() &&
        op.getState() == (read ? read.getState() : nullptr) &&
        isOwnState(op, op.getGamma()) && !reaches(op, product) &&
        viewOf(op.getKey(), /*transposed=*/false, &factor) ==
            keyOf(quadratic) &&
        viewOf(op.getValue()) == valueOf(quadratic)) {
      update = op;
      keyScale = factor;
      return;
    }
  }
}

void RetentionFuser::fuse() {
  // The scores' scale is shared between K, where the state takes it too, and
  // the finished row.
  double whole =
      quadratic.getScale().convertToDouble() * decay->getDiagonal().value_or(1);
  double rowScale = 1;
  Value start = matchRead(rowScale);
  double keyScale = whole / rowScale, wanted = keyScale;
  matchUpdate(wanted);
  if (!read) {
    rowScale = update ? whole / wanted : 1;
    keyScale = wanted;
  } else if (std::abs(wanted / keyScale - 1) > 0x1p-22) {
    update = nullptr;
  }

  Expr offset = decay->emitOffset(b);
  Exprs sizes = sizesOf(b, quadratic.getOutputs()[0]);
  EpilogueBuilder epilogue(b, View(start), sizes);
  epilogue.scale(rowScale);
  if (!decay->getDiagonal())
    epilogue.scaleAsOnDiagonal(dots ? Value(dots) : Value(), weights, offset);
  epilogue.absorbReaders(shape->slices == 1 ? EpilogueReach::Norms
                                            : EpilogueReach::Views);
  if (update && reaches(update, epilogue.getLast()))
    update = nullptr;

  RecurrenceOperands operands = {.query = quadratic.getQuery(),
                                 .key = quadratic.getKey(),
                                 .value = quadratic.getValue(),
                                 .offset = offset,
                                 .output = epilogue.createOutput()};
  if (read)
    operands.state = convertFloats(b, read.getState(), b.getF32Type());
  if (update) {
    atRows(sizes) = sizeOf(b, keyOf(quadratic)[kColumns]);
    operands.finalState = tensor::EmptyOp::create(
        b, getAsOpFoldResult(unwrap(sizes)), b.getF32Type());
  }
  auto op = LinearAttentionOp::create(b, quadratic.getLoc(), operands);
  op.getCapturesMutable().assign(quadratic.getCaptures());
  op.setKeyScale(APFloat(keyScale));
  op.setQueryLayoutAttr(quadratic.getQueryLayoutAttr());
  op.setKeyLayoutAttr(quadratic.getKeyLayoutAttr());
  op.setValueLayoutAttr(quadratic.getValueLayoutAttr());
  op.setOutputLayoutAttr(epilogue.getLayout());
  decay->moveInto(op.getDecay());
  eraseUnusedCaptures(op.getCapturesMutable(), {&op.getDecay()});
  recordSources(op, start, product.getResult());
  quadratic.erase();
  emitRemark(op.getLoc()) << "fused into a retention in linear time"
                          << (read ? ", from a state" : "")
                          << (update ? ", to a state" : "");
  if (update) {
    b.setInsertionPointAfter(op);
    update.replaceAllUsesWith(castTo(
        b, convertFloats(b, op.getResult(1), getElementTypeOrSelf(update)),
        update.getType()));
  }
  if (dots)
    dots->setAttr(kScoresAttr, b.getUnitAttr());
  epilogue.finish(op.getEpilogue(), op.getEpilogueCapturesMutable());
}

/// Retention's stabilisers divide by the sums of the rows of D and of the
/// scores. Such a sum is the same retention with a V of ones.
static void fuseRowSums(MatmulOp product, MatmulOp dots,
                        const Backend &backend) {
  auto isMatrix = [&](Operation *op) {
    return (op == dots || isPointwise(op)) &&
           shapeOf(op->getResult(0)).take_back(2) == shapeOf(dots).take_back(2);
  };
  SetVector<Operation *> near;
  for (Operation *op : findAbove(product.getLhs(), isPointwise))
    if (isMatrix(op) && near.insert(op))
      near.insert_range(findBelow(op->getResult(0), isMatrix));
  for (Operation *sum : topologicalSort(near)) {
    std::optional<Fold> fold = Fold::match(sum);
    if (!fold || sum->use_empty() || !isa<arith::AddFOp>(fold->combiner))
      continue;
    std::optional<Fold::Axes> axes = fold->findRows(sum->getOpOperand(0));
    if (!axes)
      continue;
    Builder b(sum->getLoc(), sum);
    Value terms = fold->createTerms(b, *axes);
    Type element = llvm::is_contained(findProductsBehind(terms), dots)
                       ? getElementTypeOrSelf(dots.getLhs())
                       : b.getF32Type();
    auto sums =
        createInferred<MatmulOp>(b, getElementTypeOrSelf(terms), terms,
                                 createOnes(b, {terms, kColumns}, element));
    if (RetentionFuser fuser(sums, sum->getLoc(), backend); fuser.match()) {
      fold->replace(b, *axes, sums);
      fuser.fuse();
    }
  }
}

namespace {

struct FuseRetentionPass : impl::FuseRetentionPassBase<FuseRetentionPass> {
  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    SmallVector<MatmulOp> products;
    getOperation().walk([&](MatmulOp op) { products.push_back(op); });
    bool changed = false;
    for (MatmulOp product : products) {
      auto dots = dyn_cast_if_present<MatmulOp>(findPlainScores(product));
      if (!dots || llvm::any_of(findAbove(product.getLhs(), isPointwise),
                                llvm::IsaPred<SoftmaxOp>))
        continue;
      changed = true;
      // The sums go first, since the product's kernel reads them.
      fuseRowSums(product, dots, *backend);
      if (RetentionFuser fuser(product, dots.getLoc(), *backend); fuser.match())
        fuser.fuse();
    }
    if (changed)
      resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
