#include "lib/Frontend/Raise/Guards.h"

#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

static constexpr StringLiteral kGuardAttr = "attn.guard";

static bool isNaNTest(Operation *op) {
  using enum arith::CmpFPredicate;
  auto comparison = dyn_cast<arith::CmpFOp>(op);
  if (!comparison)
    return isa<math::IsNaNOp, math::IsFiniteOp>(op);
  Value lhs = comparison.getLhs(), rhs = comparison.getRhs();
  auto tensorOf = [](Value scalar) {
    auto argument = dyn_cast<BlockArgument>(scalar);
    auto owner =
        dyn_cast<linalg::LinalgOp>(scalar.getParentBlock()->getParentOp());
    return argument && owner ? owner.getMatchingOpOperand(argument)->get()
                             : scalar;
  };
  return llvm::is_contained({UNO, ORD}, comparison.getPredicate()) ||
         tensorOf(lhs) == tensorOf(rhs);
}

bool isTestedForNaN(Value value) {
  SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size(); ++i)
    for (OpOperand &use : reached[i].getUses()) {
      Operation *user = use.getOwner();
      if (isNaNTest(user))
        return true;
      if (isa<SoftmaxOp, linalg::SoftmaxOp, tensor::DimOp>(user))
        continue;
      if (auto generic = dyn_cast<linalg::GenericOp>(user))
        reached.insert(generic.getMatchingBlockArgument(&use));
      else if (user->hasTrait<OpTrait::IsTerminator>())
        reached.insert_range(user->getParentOp()->getResults());
      else
        reached.insert_range(user->getResults());
    }
  return false;
}

void setGuard(SoftmaxOp op, double number) {
  op->setAttr(kGuardAttr,
              FloatAttr::get(Float64Type::get(op.getContext()), number));
}

std::optional<double> getGuard(SoftmaxOp op) {
  auto number = op->getAttrOfType<FloatAttr>(kGuardAttr);
  return number ? std::optional(number.getValueAsDouble()) : std::nullopt;
}

//===----------------------------------------------------------------------===//
// Finding guards
//===----------------------------------------------------------------------===//

static bool isComparison(const Element &element,
                         ArrayRef<arith::CmpFPredicate> predicates) {
  auto op = element.settled().value.getDefiningOp<arith::CmpFOp>();
  return op && llvm::is_contained(predicates, op.getPredicate());
}

static bool testsForNaN(const Element &test, const Element &x) {
  using enum arith::CmpFPredicate;
  if (test.is<math::IsNaNOp>())
    return test.operand(0).sameAs(x);
  return isComparison(test, {UNE, UNO}) && test.operand(0).sameAs(x) &&
         test.operand(1).sameAs(x);
}

/// Whether `test` holds just where all of a row of `logits` is −inf.
static bool testsForEmptyRow(const Element &test, const Element &logits) {
  auto comparesWithMinusInfinity = [](const Element &x) {
    return isComparison(x, arith::CmpFPredicate::OEQ) &&
           x.operand(1).asNumber() == -INFINITY;
  };
  int64_t axis = logits.at.back();
  if (comparesWithMinusInfinity(test))
    return isMaximumOf(test.operand(0), logits, axis);
  std::optional<Reduction> all = Reduction::match(test, axis);
  return all && !test.settled().runsAlong(axis) &&
         isa<arith::AndIOp>(all->combiner) && all->start.asNumber() == 1.0 &&
         comparesWithMinusInfinity(all->term) &&
         all->term.operand(0).sameAs(logits);
}

/// Whether `test` asks if a weight of a softmax is infinite, which none is.
static bool testsForInfiniteWeight(const Element &test) {
  bool isTest = test.is<math::IsInfOp>() ||
                (isComparison(test, arith::CmpFPredicate::OEQ) &&
                 std::isinf(test.operand(1).asNumber().value_or(0)));
  if (!isTest)
    return false;
  Element x = test.operand(0);
  x = (x.is<math::AbsFOp>() ? x.operand(0) : x).unconverted();
  auto softmax = x.settled().value.getDefiningOp<SoftmaxOp>();
  // What a guard puts in place of NaN must not overflow either.
  return softmax && !(std::abs(getGuard(softmax).value_or(0)) > 1);
}

/// A choice between a number and a weight becomes part of the softmax.
static LogicalResult absorbGuard(linalg::GenericOp op,
                                 PatternRewriter &rewriter, Builder &b,
                                 FunctionSizes &) {
  for (auto choice : op.getBody()->getOps<arith::SelectOp>()) {
    Element guarded = Element::inBody(op, choice);
    if (testsForInfiniteWeight(guarded.operand(0))) {
      rewriter.replaceOp(choice, choice.getFalseValue());
      rewriter.modifyOpInPlace(op, [] {});
      return success();
    }
    Element weight = guarded.operand(2).settled();
    auto softmax = weight.value.getDefiningOp<SoftmaxOp>();
    std::optional<double> number =
        softmax ? guarded.operand(1).asNumber() : std::nullopt;
    if (!number)
      continue;
    // A row of −inf has zeros already, or NaN if there is such a mark.
    std::optional<double> earlier = getGuard(softmax);
    if (!earlier && number == 0.0 &&
        testsForEmptyRow(guarded.operand(0), {softmax.getInput(), weight.at})) {
      rewriter.replaceOp(choice, choice.getFalseValue());
      rewriter.modifyOpInPlace(op, [] {});
      return success();
    }
    if ((earlier ? std::isnan(*earlier) : number == 0.0) &&
        !softmax.getSink() && testsForNaN(guarded.operand(0), weight)) {
      auto copy = cast<SoftmaxOp>(b.clone(*softmax));
      setGuard(copy, *number);
      replaceWithInput(rewriter, op, choice, {copy, weight.at});
      return success();
    }
  }
  return rewriter.notifyMatchFailure(
      op, "it does not replace the rows that have no softmax");
}

void addGuardRewrite(Rewrites &rewrites) {
  rewrites.add("absorb-guard", absorbGuard);
}

//===----------------------------------------------------------------------===//
// Spelling them out
//===----------------------------------------------------------------------===//

namespace {

/// A fused kernel has no weights to test, but its log-sum-exp tells the rows
/// without a softmax, and their results are replaced afterwards.
class Guard {
public:
  Guard(SoftmaxOp op, double number);
  void protectUsers(Value weights);

private:
  Value replaceRows(Value tensor, Value replacement);
  void protect(MatmulOp product);

  Builder b;
  double number;
  Value logSumExp;
};

} // namespace

Guard::Guard(SoftmaxOp op, double number) : b(op.getLoc(), op), number(number) {
  logSumExp = createInferred<LogSumExpOp>(b, getComputeType(op), op.getInput());
}

/// Without a `replacement`, by the number.
Value Guard::replaceRows(Value tensor, Value replacement) {
  Loops loops = loopsOf(tensor);
  SmallVector<Indexed> inputs = {whole(tensor),
                                 {logSumExp, ArrayRef(loops).drop_back()}};
  if (replacement)
    inputs.push_back(whole(replacement));
  Value empty = createEmpty(b, tensor.getType(), sizesOf(b, tensor));
  return mapTensors(b, inputs, whole(empty), [&](ArrayRef<Expr> x) {
    Expr isSound = x[1] < INFINITY;
    if (number != 0)
      isSound = isSound & (x[1] > -INFINITY);
    return select(isSound, x[0], replacement ? Term(x[2]) : Term(number));
  });
}

void Guard::protect(MatmulOp product) {
  b.setInsertionPointAfter(product);
  SmallVector<OpOperand *> uses(llvm::make_pointer_range(product->getUses()));
  Value replacement;
  if (number != 0) {
    // One row of such weights for each matrix.
    SmallVector<OpFoldResult> sizes =
        tensor::getMixedSizes(b, b.getLoc(), product.getLhs());
    atRows(sizes) = b.getIndexAttr(1);
    Type element = getElementTypeOrSelf(product.getLhs());
    Value empty = tensor::EmptyOp::create(b, sizes, element);
    auto row =
        linalg::FillOp::create(b, constant(b, element, number).value(), empty);
    replacement = createInferred<MatmulOp>(
        b, getElementTypeOrSelf(product), row.getResult(0), product.getRhs(),
        product.getTransposeRhs(), product.getGrouped());
  }
  Value result = replaceRows(product, replacement);
  for (OpOperand *use : uses)
    use->set(result);
}

void Guard::protectUsers(Value weights) {
  SmallVector<OpOperand *> others;
  for (OpOperand *use :
       llvm::to_vector(llvm::make_pointer_range(weights.getUses()))) {
    Operation *user = use->getOwner();
    if (isa<MatmulOp>(user) && use->getOperandNumber() == 0 &&
        user->getOperand(1) != weights)
      protect(cast<MatmulOp>(user));
    else if (isa<arith::TruncFOp, arith::ExtFOp>(user))
      protectUsers(user->getResult(0));
    else if (!isa<tensor::DimOp>(user))
      others.push_back(use);
  }
  if (others.empty())
    return;
  b.setInsertionPointAfterValue(weights);
  Value result = replaceRows(weights, {});
  for (OpOperand *use : others)
    use->set(result);
}

void expandGuards(func::FuncOp function) {
  function.walk([](SoftmaxOp op) {
    if (std::optional<double> number = getGuard(op)) {
      op->removeAttr(kGuardAttr);
      Guard(op, *number).protectUsers(op);
    }
  });
}

} // namespace attn
