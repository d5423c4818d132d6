// Replaces each (Q Kᵀ ⊙ D) V by an attn.recurrence, if D is made of a running
// sum or product of gates.

#include "dialect/CumulativeOps.h"
#include "dialect/MapTensors.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Shapes.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Fusion/CreateAttention.h"
#include "lib/Fusion/Fold.h"
#include "lib/Fusion/Gates/FindGate.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Sizes/Views.h"

namespace attn {
#define GEN_PASS_DEF_FINDRECURRENCESPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Whether `op` may lie between a gate and the weights.
static bool leadsToWeights(Operation *op) {
  return isPointwise(op) || isa<linalg::GenericOp>(op);
}

/// Whether a running total reaches the weights, or the factors of their scores.
static bool mayBeGated(Value weights) {
  SetVector<Operation *> above = findAbove(weights, leadsToWeights, 256);
  return llvm::none_of(above, llvm::IsaPred<SoftmaxOp>) &&
         llvm::any_of(above, [](Operation *op) {
           return isCumulative(op) ||
                  (isa<MatmulOp>(op) &&
                   llvm::any_of(op->getOperands(), comesFromTotal));
         });
}

static bool isDifference(Operation *op, Value lhs, Value rhs) {
  auto map = dyn_cast<linalg::GenericOp>(op);
  if (!map)
    return isa<arith::SubFOp>(op) && op->getOperand(0) == lhs &&
           op->getOperand(1) == rhs;
  Block &body = *map.getBody();
  return map->getNumResults() == 1 &&
         map.getDpsInputs() == SmallVector<Value>{lhs, rhs} &&
         llvm::all_of(map.getIndexingMapsArray(),
                      std::mem_fn(&AffineMap::isIdentity)) &&
         body.getTerminator()->getOperand(0).getDefiningOp() == &body.front() &&
         isDifference(&body.front(), body.getArgument(0), body.getArgument(1));
}

/// PyTorch has no exclusive sum, so its users write cumsum(x) − x.
static void findExclusiveSums(CumSumOp sum) {
  if (sum.getExclusive())
    return;
  for (Operation *user : llvm::to_vector(sum->getUsers())) {
    if (!isDifference(user, sum, sum.getInput()))
      continue;
    Builder b(user->getLoc(), user);
    auto exclusive = cast<CumSumOp>(b.clone(*sum));
    exclusive.setExclusive(true);
    Value difference = user->getResult(0);
    difference.replaceAllUsesWith(castTo(b, exclusive, difference.getType()));
  }
}

static Value createRecurrence(Builder &b, MatmulOp product, WeightCode &code,
                              const GatedWeight &weight) {
  Builder &scalars = code.query.builder();
  // What ignores the channel is cheaper as beta, or on the finished row.
  Monomial query, key, beta, row;
  for (const Monomial::Factor &factor : weight.rest.factors) {
    bool isOfKey = code.uses(factor.value, code.key);
    Monomial &owner = code.uses(factor.value, code.channel)
                          ? (isOfKey ? key : query)
                          : (isOfKey ? beta : row);
    owner.factors.push_back(factor);
  }
  // Masks select, so a hidden token may hold anything.
  auto masked = [&](Expr scalar, Expr token) {
    for (auto [condition, holds] : weight.masks)
      if (Expr test(scalars, condition); code.uses(test, token))
        scalar = holds ? select(test, scalar, 0) : select(test, 0, scalar);
    return scalar;
  };
  auto create = [&](const Monomial &factors, Expr token,
                    std::optional<Expr> last = std::nullopt) {
    Expr scalar = masked(multiplyOut(scalars, factors), token);
    return code.createTensor(scalar, token, last);
  };
  Value q = create(query, code.query, code.channel);
  Value k = create(key, code.key, code.channel);
  Value v = code.createTensor(masked(code.value, code.key), code.key,
                              code.column, /*isWhole=*/true);
  Value gate = code.createGate(weight.gate, code.query);
  Value betas = beta.factors.empty() ? Value() : create(beta, code.key);
  Value rows = row.factors.empty() ? Value() : create(row, code.query);

  auto type = cast<RankedTensorType>(v.getType());
  SmallVector<int64_t> state(type.getShape());
  atRows(state) = atColumns(shapeOf(k));
  Type element = getElementTypeOrSelf(product);
  auto op = RecurrenceOp::create(
      b, type.clone(rows ? b.getF32Type() : element),
      type.clone(state, b.getF32Type()), q, k, v, gate, betas,
      /*state=*/Value(), /*sequences=*/Value(), APFloat(weight.rest.number),
      /*delta=*/false, /*grouped=*/false);
  recordSources(op, product);
  Value result = op->getResult(0);
  if (rows)
    result = mapTensors(
        b, {whole(result), whole(rows)},
        whole(createEmpty(b, type.clone(element), sizesOf(b, v))),
        [&](Elements x) { return (x[0] * x[1].toF32()).to(element); });
  return castTo(b, result, product.getType());
}

/// The product in linear time. If there is none, it leaves the reason.
static Value findRecurrence(MatmulOp product, FunctionSizes &sizes) {
  Builder b(product.getLoc(), product);
  sizes.forgetOps();
  WeightCode code(b, product);
  llvm::Expected<GatedWeight> weight = GatedWeight::find(b, code, sizes);
  if (weight)
    return createRecurrence(b, product, code, *weight);
  Reason(Obstacle::NoRecurrence, toString(weight.takeError())).leaveOn(product);
  return {};
}

/// Normalisers divide by the sums of the rows of the weights. Such a sum is the
/// same recurrence with a V of ones.
static void findRowSums(MatmulOp product, FunctionSizes &sizes) {
  auto isMatrix = [&](Operation *op) {
    return isPointwise(op) && shapeOf(op->getResult(0)).take_back(2) ==
                                  shapeOf(product.getLhs()).take_back(2);
  };
  SetVector<Operation *> near;
  for (Operation *op : findAbove(product.getLhs(), isMatrix))
    if (isMatrix(op))
      near.insert_range(findBelow(op->getResult(0), isMatrix));
  for (Operation *sum : near) {
    std::optional<Fold> fold = Fold::match(sum);
    if (!fold || sum->use_empty() || !isa<arith::AddFOp>(fold->combiner))
      continue;
    std::optional<Fold::Axes> axes = fold->findRows(sum->getOpOperand(0));
    if (!axes || getComputeType(sum).isF64())
      continue;
    Builder b(sum->getLoc(), sum);
    Value terms = fold->createTerms(b, *axes);
    auto sums = createInferred<MatmulOp>(
        b, getElementTypeOrSelf(terms), terms,
        createOnes(b, {terms, kColumns}, getElementTypeOrSelf(terms)));
    if (Value found = findRecurrence(sums, sizes))
      fold->replace(b, *axes, found);
  }
}

namespace {

struct FindRecurrencesPass
    : impl::FindRecurrencesPassBase<FindRecurrencesPass> {
  void runOnOperation() override {
    Scope scope(getOperation());
    bool changed = false;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      SmallVector<MatmulOp> products;
      function.walk([&](MatmulOp op) {
        if (!getComputeType(op).isF64() && mayBeGated(op.getLhs()))
          products.push_back(op);
      });
      if (products.empty())
        continue;
      changed = true;
      SmallVector<CumSumOp> sums;
      function.walk([&](CumSumOp sum) { sums.push_back(sum); });
      llvm::for_each(sums, findExclusiveSums);
      FunctionSizes sizes(function);
      if (scope.isStandalone() && function.getBody().hasOneBlock())
        sizes.simplify();
      for (MatmulOp product : products) {
        findRowSums(product, sizes);
        if (Value found = findRecurrence(product, sizes))
          product.replaceAllUsesWith(found);
      }
    }
    if (changed)
      resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
