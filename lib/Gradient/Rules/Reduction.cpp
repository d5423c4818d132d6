#include "lib/Gradient/Rules/Reduction.h"

#include "dialect/Tensors.h"
#include "lib/Gradient/Rules/LoopNest.h"

using namespace mlir;

namespace attn {

ReducedOutput::ReducedOutput(linalg::LinalgOp op, OpOperand &init)
    : op(op), init(init), total(op.getMatchingBlockArgument(&init)),
      yielded(op.getMatchingYieldValue(&init)->get()),
      carried(llvm::from_range, op.getRegionOutputArgs()) {
  op->walk([&](Operation *inner) {
    if (llvm::any_of(inner->getOperands(),
                     [&](Value x) { return carried.contains(x); }))
      carried.insert_range(isa<scf::YieldOp>(inner)
                               ? inner->getParentOp()->getResults()
                               : inner->getResults());
  });
}

bool ReducedOutput::isSum(Value value) const {
  Operation *step = value.getDefiningOp();
  if (!step || !carried.contains(value))
    return value == total;
  auto isTerm = [&](Value x) { return !carried.contains(x); };
  if (auto branch = dyn_cast<scf::IfOp>(step)) {
    unsigned i = cast<OpResult>(value).getResultNumber();
    return isTerm(branch.getCondition()) &&
           isSum(branch.thenYield().getOperand(i)) &&
           isSum(branch.elseYield().getOperand(i));
  }
  OperandRange x = step->getOperands();
  if (isa<arith::AddFOp>(step) && isTerm(x[0]))
    return isSum(x[1]);
  if (isa<arith::AddFOp, arith::SubFOp>(step))
    return isSum(x[0]) && isTerm(x[1]);
  if (isa<math::FmaOp>(step))
    return isTerm(x[0]) && isTerm(x[1]) && isSum(x[2]);
  if (isa<arith::SelectOp>(step))
    return isTerm(x[0]) && isSum(x[1]) && isSum(x[2]);
  return isa<arith::ExtFOp, arith::TruncFOp>(step) && isSum(x[0]);
}

/// `first`, with the sizes of `rows`, updated by `body` for each term.
static Indexed reduce(Builder &b, ArrayRef<Indexed> inputs, const Indexed &rows,
                      Type type, double first,
                      function_ref<Expr(Elements)> body) {
  Indexed totals =
      fillAlong(b, rows.operand, loopsOf(rows.operand), type, first);
  totals.loops = rows.loops;
  return {mapTensors(b, inputs, totals, body), rows.loops};
}

/// The terms that equal the `best` share its cotangent equally.
static Value shareAmongBest(Builder &b, Value terms, const Indexed &best,
                            const Indexed &cotangent) {
  Type type = getWideType(terms.getType());
  Indexed count =
      reduce(b, {whole(terms), best}, best, type, 0,
             [&](Elements x) { return x[2] + equal(x[0], x[1]).to(type); });
  return mapTensors(b, {whole(terms), best, cotangent, count},
                    whole(createEmptyLike(b, terms)), [&](Elements x) {
                      Expr share = (x[2].to(type) / x[3]).to(x[0].type());
                      return select(equal(x[0], x[1]), share, 0);
                    });
}

/// The cotangent times the product of all other terms, some of which may be 0.
static Value multiplyOthers(Builder &b, Value terms, const Indexed &cotangent) {
  Type type = getWideType(terms.getType());
  auto unlessZero = [&](Expr x) { return select(equal(x, 0), 1, x.to(type)); };
  Indexed zeros = reduce(b, whole(terms), cotangent, type, 0, [&](Elements x) {
    return x[1] + equal(x[0], 0).to(type);
  });
  Indexed rest = reduce(b, whole(terms), cotangent, type, 1,
                        [&](Elements x) { return x[1] * unlessZero(x[0]); });
  return mapTensors(b, {whole(terms), zeros, rest, cotangent},
                    whole(createEmptyLike(b, terms)), [&](Elements x) {
                      Expr others = x[2] / unlessZero(x[0]);
                      Expr term = (others * x[3].to(type)).to(x[0].type());
                      Expr own = equal(x[0], 0).to(type);
                      return select(equal(x[1], own), term, 0);
                    });
}

/// The terms become a tensor and are reduced again, so that a maximum is one of
/// the very numbers that it is compared with.
LogicalResult ReducedOutput::differentiate(Value cotangent,
                                           Adjoints &adjoints) {
  using namespace arith;
  auto choice = yielded.getDefiningOp<SelectOp>();
  if (choice && (choice.getFalseValue() != total ||
                 carried.contains(choice.getCondition())))
    choice = nullptr;
  Operation *step = (choice ? choice.getTrueValue() : yielded).getDefiningOp();
  bool isKnown =
      isa_and_present<MulFOp, MaximumFOp, MinimumFOp, MaxNumFOp, MinNumFOp>(
          step) &&
      llvm::is_contained(step->getOperands(), total);
  Value term = isKnown ? step->getOperand(step->getOperand(0) == total) : total;
  if (carried.contains(term))
    return refuseGradient(op) << ": it reduces by something other than a sum, "
                                 "a product, a maximum or a minimum";

  Builder &b = adjoints.b;
  Type type = total.getType();
  double neutral = isa<MulFOp>(step)                  ? 1
                   : isa<MaximumFOp, MaxNumFOp>(step) ? -INFINITY
                                                      : INFINITY;
  auto combine = [&](Elements x) {
    return Expr(b, clone(b, step, type, unwrap(x))->getResult(0));
  };
  Indexed first(init.get(), {});
  int64_t spare = op.getNumLoops();
  for (AffineExpr index : op.getMatchingIndexingMap(&init).getResults()) {
    auto loop = dyn_cast<AffineDimExpr>(index);
    first.loops.push_back(loop ? loop.getPosition() : spare++);
  }
  return adjoints.sweep([&] {
    LoopNest nest(b, op);
    Value empty = nest.outside(
        [&] { return tensor::EmptyOp::create(b, nest.sizes, type); });
    Value terms = nest.finish(whole(empty), [&](Expr) {
      Expr own = nest.copyOf(term);
      return choice ? select(nest.copyOf(choice.getCondition()), own, neutral)
                    : own;
    });
    Indexed rows = reduce(b, whole(terms), first, type, neutral, combine);
    (void)adjoints.sweep([&] {
      adjoints.add(
          mapTensors(b, whole(rows.operand), whole(first.operand), combine),
          cotangent);
    });
    Indexed ofRows(adjoints.take(rows.operand), rows.loops);
    adjoints.add(terms, isa<MulFOp>(step)
                            ? multiplyOthers(b, terms, ofRows)
                            : shareAmongBest(b, terms, rows, ofRows));
  });
}

} // namespace attn
