#include "lib/Fusion/SplitWeights.h"

#include "dialect/MapTensors.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

SplitWeights::SplitWeights(Builder &outer, MatmulOp product)
    : matrix(outer, product.getLhs(), product.getType().getRank(),
             shapeOf(product.getLhs()), /*spelled=*/nullptr) {
  for (const MatrixCode::Leaf &leaf : matrix.leaves)
    degrees[leaf.standIn] =
        isa<SoftmaxOp>(leaf.op) && !leaf.isTransposed && !leaf.isMoved
            ? Degree::Linear
            : Degree::Other;
}

SmallVector<SoftmaxOp> SplitWeights::getSoftmaxes() const {
  SmallVector<SoftmaxOp> softmaxes;
  for (const MatrixCode::Leaf &leaf : matrix.leaves)
    if (auto softmax = dyn_cast<SoftmaxOp>(leaf.op))
      softmaxes.push_back(softmax);
  return softmaxes;
}

SplitWeights::Degree SplitWeights::classify(Value value) {
  if (auto found = degrees.find(value); found != degrees.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  Degree degree = op ? classify(op) : Degree::Free;
  return degrees[value] = degree;
}

SplitWeights::Degree SplitWeights::classify(Operation *op) {
  auto isFree = [&](Value x) { return classify(x) == Degree::Free; };
  auto isTerm = [&](Value x) {
    return classify(x) == Degree::Linear || asNumber(x) == 0.0;
  };
  OperandRange x = op->getOperands();
  if (llvm::all_of(x, isFree))
    return Degree::Free;
  bool isLinear = false;
  if (isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::ExtFOp,
          arith::TruncFOp>(op))
    isLinear = llvm::all_of(x, isTerm);
  else if (isa<arith::MulFOp, arith::DivFOp>(op))
    isLinear = (isTerm(x[0]) && isFree(x[1])) ||
               (isa<arith::MulFOp>(op) && isFree(x[0]) && isTerm(x[1]));
  else if (isa<arith::SelectOp>(op))
    isLinear = isFree(x[0]) && isTerm(x[1]) && isTerm(x[2]);
  return isLinear ? Degree::Linear : Degree::Other;
}

/// A linear value, given some of the stand-ins in `terms`. Null is 0.
Value SplitWeights::project(Value value, Terms &terms) {
  if (auto found = terms.find(value); found != terms.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  Builder &b = matrix.element.builder();
  SmallVector<Value> operands;
  Value kept;
  for (Value operand : op->getOperands()) {
    bool isLinear = classify(operand) == Degree::Linear;
    Value term = isLinear ? project(operand, terms) : Value();
    kept = term ? term : kept;
    operands.push_back(isLinear ? term : operand);
  }
  bool isAlone = llvm::is_contained(operands, Value());
  if (kept && isAlone && isa<arith::AddFOp, arith::SubFOp>(op)) {
    if (isa<arith::SubFOp>(op) && !operands.front())
      kept = -Expr(b, kept);
  } else if (kept) {
    llvm::replace(operands, Value(), constant(b, kept.getType(), 0).value());
    kept = clone(b, op, value.getType(), operands)->getResult(0);
  }
  return terms[value] = kept;
}

void SplitWeights::addTerm(SoftmaxOp softmax, AttentionOp op) {
  Terms terms;
  for (const MatrixCode::Leaf &leaf : matrix.leaves)
    terms[leaf.standIn] =
        leaf.op == softmax
            ? matrix.code.getArgument().to(leaf.standIn.getType()).value()
            : Value();
  Value term = project(matrix.element, terms);

  Builder b = startRegion(op, op.getWeight(), /*leading=*/1);
  YieldOp::create(b, copyInto(b, op, {op.getWeight().getArgument(0)},
                              matrix.region, matrix.code.getCaptures(), term));
  widenFloats(op.getWeight(), b.getF32Type());
  simplifyRegions(op);
}

namespace {

class FactorFinder {
public:
  FactorFinder(AttentionOp op, Region &region)
      : values(region, op.getRank()), takesConstants(!op.getUnnormalized()) {}

  /// Drops row factors from the product or quotient in `use`.
  void strip(OpOperand &use);

  /// The ops that were dropped, each with the operand that was not a factor.
  SmallVector<std::pair<Operation *, unsigned>> dropped;

private:
  bool isFactor(Value value) {
    return !values.usesScore(value) && !values.usesKey(value) &&
           (takesConstants || !asNumber(value));
  }

  RegionValues values;
  bool takesConstants;
};

} // namespace

void FactorFinder::strip(OpOperand &use) {
  Operation *op = use.get().getDefiningOp();
  if (!isa_and_present<arith::MulFOp, arith::DivFOp, arith::NegFOp>(op) ||
      !op->hasOneUse())
    return;
  bool commutes = isa<arith::MulFOp>(op);
  unsigned rest = commutes && isFactor(op->getOperand(0)) ? 1 : 0;
  strip(op->getOpOperand(rest));
  if (isa<arith::NegFOp>(op) ? takesConstants
                             : isFactor(op->getOperand(1 - rest))) {
    dropped.emplace_back(op, rest);
    use.set(op->getOperand(rest));
    op->getOpOperand(rest).drop();
  } else if (commutes) {
    strip(op->getOpOperand(1));
  }
}

Value hoistRowFactors(Builder &b, AttentionOp op, Value result) {
  Region &region = op.getUnnormalized() ? op.getScore() : op.getWeight();
  if (region.empty())
    return result;
  FactorFinder finder(op, region);
  finder.strip(region.front().getTerminator()->getOpOperand(0));
  if (finder.dropped.empty())
    return result;

  Expr hasKeys = sizeOf(b, keyOf(op)[kRows]) > 0;
  Value scaled = mapTensors(b, {}, whole(result), [&](ArrayRef<Expr> x) {
    IRMapping values;
    values.map(
        region.getArguments().take_back(op.getRank() + op.getCaptures().size()),
        llvm::to_vector(llvm::concat<Value>(unwrap(getPoint(b, result)),
                                            op.getCaptures())));
    Expr element = x[0];
    for (auto [step, rest] : finder.dropped) {
      SmallVector<Value> operands(step->getNumOperands(), element);
      if (operands.size() == 2)
        operands[1 - rest] = inlineValue(b, region, step->getOperand(1 - rest),
                                         values, readTensor);
      element = {b, clone(b, step, element.type(), operands)->getResult(0)};
    }
    return select(hasKeys, element, x[0]);
  });
  for (auto [step, rest] : finder.dropped)
    step->erase();
  simplifyRegions(op);
  return scaled;
}

} // namespace attn
