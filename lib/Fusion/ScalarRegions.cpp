#include "lib/Fusion/ScalarRegions.h"

#include "dialect/Loads.h"
#include "dialect/ScoreRegions.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Analysis/Scale.h"
#include "lib/Emit/Expr.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace attn {

std::optional<double> asNumber(Value value) {
  APFloat real(0.0);
  APInt whole;
  if (matchPattern(value, m_ConstantFloat(&real)))
    return FloatAttr::getValueAsDouble(real);
  if (matchPattern(value, m_ConstantInt(&whole)))
    return static_cast<double>(whole.getSExtValue());
  return std::nullopt;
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

/// A small whole power costs a few products, and not a logarithm and an exp.
static LogicalResult multiplyOut(math::PowFOp op, PatternRewriter &rewriter) {
  constexpr double kHighest = 16;
  double exponent = asNumber(op.getRhs()).value_or(0);
  if (!(exponent >= 2 && exponent <= kHighest) ||
      exponent != std::floor(exponent))
    return rewriter.notifyMatchFailure(op, "no small whole exponent");
  Builder b(op.getLoc(), rewriter);
  auto bits = static_cast<unsigned>(exponent);
  Expr base(b, op.getLhs()), power = base;
  for (unsigned bit = llvm::bit_floor(bits) / 2; bit > 0; bit /= 2)
    power = (bits & bit) != 0 ? power * power * base : power * power;
  rewriter.replaceOp(op, power.value());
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
  patterns.add(multiplyOut);
  (void)applyPatternsGreedily(op, std::move(patterns));
  eliminateCommonSubExpressions(rewriter, dominance, op);
  while (succeeded(AttentionOp::canonicalize(op, rewriter))) {
  }
}

Builder startRegion(AttentionOp op, Region &region, unsigned leading) {
  Builder b(op.getLoc(), op.getContext());
  SmallVector<Type> types(leading, b.getF32Type());
  types.append(op.getRank(), b.getIndexType());
  llvm::append_range(types, llvm::map_range(op.getCaptures(), typeInRegion));
  b.createBlock(&region, {}, types, SmallVector(types.size(), op.getLoc()));
  return b;
}

Value copyInto(Builder &b, AttentionOp op, ValueRange leading, Region &from,
               ValueRange captures, Value wanted) {
  Block *to = b.getInsertionBlock();
  SmallVector<Value> arguments(leading);
  llvm::append_range(arguments, to->getArguments()
                                    .drop_back(op.getCaptures().size())
                                    .take_back(op.getRank()));
  for (Value capture : llvm::to_vector(captures)) {
    size_t position =
        llvm::find(op.getCaptures(), capture) - op.getCaptures().begin();
    if (position == op.getCaptures().size()) {
      op.getCapturesMutable().append(capture);
      for (Region *region : findCapturingRegions(op))
        region->addArgument(typeInRegion(capture), capture.getLoc());
    }
    arguments.push_back(
        to->getArguments().take_back(op.getCaptures().size())[position]);
  }
  IRMapping values;
  values.map(from.getArguments(), arguments);
  return inlineValue(b, from, wanted, values,
                     [&](ReadOp read, Expr table, ArrayRef<Expr> indices) {
                       auto copy = ReadOp::create(b, table, unwrap(indices));
                       copy->setAttrs(read->getAttrs());
                       return Expr(b, copy);
                     });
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
  double product = scale * factor;
  if (!canBeScale(product))
    return false;
  scale = product;
  return true;
}

std::optional<double> getFactor(Operation *op) {
  if (!isa<arith::MulFOp, arith::DivFOp>(op))
    return std::nullopt;
  std::optional<double> number = asNumber(op->getOperand(1));
  return number && isa<arith::DivFOp>(op) ? 1 / *number : number;
}

void absorbScale(AttentionOp op) {
  if (op.getScore().empty() || op.getSegments())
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

void addToMask(AttentionOp op, ArrayRef<Value> conditions) {
  if (op.getMask().empty()) {
    Builder b = startRegion(op, op.getMask(), /*leading=*/0);
    YieldOp::create(b, constant(b, b.getI1Type(), 1).value());
  }
  Operation *yield = op.getMask().front().getTerminator();
  Builder b(op.getLoc(), yield);
  RegionValues values(op.getScore(), op.getRank());
  IRMapping mapping;
  mapping.map(op.getScore().getArguments().drop_front(op.getProductCount()),
              op.getMask().getArguments());
  for (Operation &inner : op.getScore().front().without_terminator())
    if (!values.usesScore(inner.getResult(0)))
      b.clone(inner, mapping);
  Expr visible(b, yield->getOperand(0));
  for (Value condition : llvm::reverse(conditions))
    visible = visible & Expr(b, mapping.lookup(condition));
  yield->setOperand(0, visible);
}

} // namespace attn
