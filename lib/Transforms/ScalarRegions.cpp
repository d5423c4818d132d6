#include "lib/Transforms/ScalarRegions.h"

#include "lib/Analysis/RegionValues.h"
#include "lib/Codegen/Common/Expr.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace attn {

static std::optional<double> asNumber(Value value) {
  APFloat number(0.0);
  if (!matchPattern(value, m_ConstantFloat(&number)))
    return std::nullopt;
  return FloatAttr::getValueAsDouble(number);
}

/// The condition of a choice among constants, such as a mask of 0 and 1.
static Value findChoice(Value value, int depth = 3) {
  Operation *op = value.getDefiningOp();
  if (isa_and_present<arith::ExtUIOp, arith::UIToFPOp>(op) &&
      op->getOperand(0).getType().isInteger(1))
    return op->getOperand(0);
  auto select = dyn_cast_if_present<arith::SelectOp>(op);
  if (!select || depth == 0 ||
      !llvm::all_of(select->getOperands().drop_front(), [&](Value arm) {
        return matchPattern(arm, m_Constant()) || findChoice(arm, depth - 1);
      }))
    return {};
  return select.getCondition();
}

namespace {

/// f(c ? x : y) = c ? f(x) : f(y) for constants. Exporters turn a condition
/// into numbers, compute with those, and compare; this gives the condition
/// back.
struct FoldThroughChoice : OpTraitRewritePattern<OpTrait::Elementwise> {
  using OpTraitRewritePattern::OpTraitRewritePattern;

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    auto isChoice = [](Value operand) {
      return findChoice(operand) != nullptr;
    };
    auto choice = llvm::find_if(op->getOperands(), isChoice);
    if (choice == op->operand_end() || op->getNumResults() != 1 ||
        isa<arith::SelectOp>(op) ||
        !llvm::all_of(op->getOperands(), [&](Value operand) {
          return matchPattern(operand, m_Constant()) || isChoice(operand);
        }))
      return failure();
    Builder b(op->getLoc(), rewriter);
    auto select = (*choice).getDefiningOp<arith::SelectOp>();
    auto evaluate = [&](bool holds) {
      IRMapping values;
      values.map(*choice,
                 select ? select->getOperand(holds ? 1 : 2)
                        : constant(b, (*choice).getType(), int{holds}).value());
      return b.clone(*op, values)->getResult(0);
    };
    Value ifTrue = evaluate(true), ifFalse = evaluate(false);
    rewriter.replaceOpWithNewOp<arith::SelectOp>(op, findChoice(*choice),
                                                 ifTrue, ifFalse);
    return success();
  }
};

} // namespace

/// The mask analysis reads and, or and not.
static LogicalResult selectAsLogic(arith::SelectOp op,
                                   PatternRewriter &rewriter) {
  if (!op.getType().isInteger(1))
    return failure();
  Builder b(op.getLoc(), rewriter);
  Exprs x = wrap(b, op->getOperands());
  Expr first = x[0] & x[1];
  rewriter.replaceOp(op, (first | ((!x[0]) & x[2])).value());
  return success();
}

void simplifyRegions(AttentionOp op) {
  MLIRContext *context = op.getContext();
  PatternRewriter rewriter(context);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, op);

  RewritePatternSet patterns(context);
  arith::SelectOp::getCanonicalizationPatterns(patterns, context);
  arith::XOrIOp::getCanonicalizationPatterns(patterns, context);
  arith::IndexCastOp::getCanonicalizationPatterns(patterns, context);
  patterns.add<FoldThroughChoice>(context);
  patterns.add(selectAsLogic);
  (void)applyPatternsGreedily(op, std::move(patterns));
  eliminateCommonSubExpressions(rewriter, dominance, op);
  while (succeeded(AttentionOp::canonicalize(op, rewriter))) {
  }
}

Expr readTensor(ReadOp, Expr tensor, ArrayRef<Expr> indices) {
  Builder &b = tensor.builder();
  Exprs at = llvm::map_to_vector<4>(indices, std::mem_fn(&Expr::toIndex));
  return {b, tensor::ExtractOp::create(b, tensor.value(), unwrap(at))};
}

Expr inlineOnTensors(Builder &b, Region &region, ValueRange arguments) {
  IRMapping values;
  values.map(region.getArguments(), arguments);
  return inlineValue(b, region, region.front().back().getOperand(0), values,
                     readTensor);
}

bool tryScale(double &scale, double factor) {
  // Back ends multiply by further constants, in f32.
  constexpr double limit = 0x1p40;
  double product = scale * factor;
  if (!(product > 1 / limit && product < limit))
    return false;
  scale = product;
  return true;
}

/// The constant that `op` multiplies its first operand by.
static std::optional<double> getFactor(Operation *op) {
  if (!isa<arith::MulFOp, arith::DivFOp>(op))
    return std::nullopt;
  std::optional<double> number = asNumber(op->getOperand(1));
  return number && isa<arith::DivFOp>(op) ? 1 / *number : number;
}

void absorbScale(AttentionOp op) {
  if (op.getScore().empty())
    return;
  Value score = op.getScore().getArgument(0);
  double scale = op.getScale().convertToDouble();
  while (score.hasOneUse()) {
    Operation *user = *score.user_begin();
    std::optional<double> factor = getFactor(user);
    if (!factor || !tryScale(scale, *factor))
      break;
    user->getResult(0).replaceAllUsesWith(score);
    user->erase();
  }
  op.setScale(APFloat(scale));
}

namespace {

/// Walks up the score region from its result, through the ops that keep a score
/// of at most `limit` that low, and collects the conditions that avoid it.
class Peeler {
public:
  Peeler(AttentionOp op, double limit)
      : op(op), values(op.getScore(), op.getRank()), limit(limit),
        b(op.getLoc(), op.getScore().front().getTerminator()) {}

  bool run();

private:
  Value peel(Value score);
  Value peelSelect(arith::SelectOp select);
  Value peelOperands(Operation *producer, unsigned count);
  bool mayBeFiniteMask(Value term);

  AttentionOp op;
  RegionValues values;
  double limit;
  Builder b;
  SmallVector<Value> conditions;
  DenseMap<Value, Value> peeled;
};

} // namespace

/// `score` as it is where all the conditions hold.
Value Peeler::peel(Value score) {
  Operation *producer = score.getDefiningOp();
  if (!producer)
    return score;
  if (Value known = peeled.lookup(score))
    return known;

  Value result = score;
  bool isExact = std::isinf(limit);
  if (auto select = dyn_cast<arith::SelectOp>(producer))
    result = peelSelect(select);
  else if (isa<arith::AddFOp>(producer))
    result = peelOperands(producer, 2);
  else if (isa<arith::SubFOp, arith::ExtFOp>(producer) ||
           (isa<arith::MaximumFOp, arith::MaxNumFOp>(producer) &&
            asNumber(producer->getOperand(1)).value_or(0) <= limit) ||
           (isExact && getFactor(producer).value_or(0) > 0))
    result = peelOperands(producer, 1);
  else if (!isExact && mayBeFiniteMask(score))
    conditions.push_back(!(Expr(b, score).toF32() <= limit));
  return peeled[score] = result;
}

Value Peeler::peelSelect(arith::SelectOp select) {
  Expr condition(b, select.getCondition());
  auto hides = [&](Value arm) { return asNumber(arm).value_or(0) <= limit; };
  if (values.usesScore(condition))
    return select;
  if (hides(select.getFalseValue())) {
    conditions.push_back(condition);
    return peel(select.getTrueValue());
  }
  if (hides(select.getTrueValue())) {
    conditions.push_back(!condition);
    return peel(select.getFalseValue());
  }
  return select;
}

Value Peeler::peelOperands(Operation *producer, unsigned count) {
  SmallVector<Value> operands(producer->getOperands());
  for (Value &operand : MutableArrayRef(operands).take_front(count))
    operand = peel(operand);
  if (isa<arith::AddFOp>(producer))
    for (unsigned i : {0, 1})
      if (asNumber(operands[i]) == 0.0)
        return operands[1 - i];
  return clone(b, producer, producer->getResultTypes(), operands)->getResult(0);
}

/// Exporters pass finite masks as tensors, or multiply 0 or 1 by a huge number.
/// Looking for them in any other term would only cost time.
bool Peeler::mayBeFiniteMask(Value term) {
  if (values.usesScore(term))
    return false;
  if (auto read = term.getDefiningOp<ReadOp>())
    return !values.isDenseBias(read) &&
           llvm::is_contained(read.getIndices(), values.getKey());
  return getFactor(term.getDefiningOp()).value_or(0) <= limit;
}

void addToMask(AttentionOp op, ArrayRef<Value> conditions) {
  RegionValues values(op.getScore(), op.getRank());
  Block &score = op.getScore().front();
  auto shared = score.getArguments().drop_front();
  Builder inMask(op.getLoc(), op.getContext());
  if (op.getMask().empty()) {
    Block *block = inMask.createBlock(&op.getMask());
    for (Value argument : shared)
      block->addArgument(argument.getType(), argument.getLoc());
    YieldOp::create(inMask, constant(inMask, inMask.getI1Type(), 1).value());
  }
  Operation *yield = op.getMask().front().getTerminator();
  inMask.setInsertionPoint(yield);

  IRMapping mapping;
  mapping.map(shared, op.getMask().getArguments());
  for (Operation &inner : score.without_terminator())
    if (!values.usesScore(inner.getResult(0)))
      inMask.clone(inner, mapping);
  Expr visible(inMask, yield->getOperand(0));
  for (Value condition : llvm::reverse(conditions))
    visible = visible & Expr(inMask, mapping.lookup(condition));
  yield->setOperand(0, visible);
}

bool Peeler::run() {
  Operation *yield = op.getScore().front().getTerminator();
  yield->setOperand(0, peel(yield->getOperand(0)));
  if (!conditions.empty())
    addToMask(op, conditions);
  simplifyRegions(op);
  return !conditions.empty();
}

void peelMask(AttentionOp op) {
  if (!op.getScore().empty())
    Peeler(op, -INFINITY).run();
}

bool peelFiniteMask(AttentionOp op) {
  return !op.getScore().empty() && Peeler(op, kFiniteMask).run();
}

} // namespace attn
