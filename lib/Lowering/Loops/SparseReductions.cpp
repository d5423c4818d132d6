#include "lib/Lowering/Loops/SparseReductions.h"

#include "lib/Lowering/Loops/LinalgTasks.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attn {
namespace {

/// The most lines that a CPU task takes side by side.
constexpr int64_t kRunLength = 256;

/// One conjunct of the condition: `key` compared with a loop's index.
struct Test {
  unsigned loop;
  arith::CmpIPredicate predicate;
  Value key;
};

struct Match {
  bool isScatter() const {
    return tests.front().predicate == arith::CmpIPredicate::eq;
  }

  arith::SelectOp choice;
  SmallVector<Test, 2> tests;
  /// The rest of the condition.
  SmallVector<Value> others;
  /// The values of the body that differ along the tested loops.
  DenseSet<Value> dependent;
};

std::optional<unsigned> getLoop(Value value) {
  auto index = value.getDefiningOp<linalg::IndexOp>();
  return index ? std::optional<unsigned>(index.getDim()) : std::nullopt;
}

void collectTests(linalg::LinalgOp op, Value condition, bool testsReductions,
                  Match &match) {
  if (auto both = condition.getDefiningOp<arith::AndIOp>()) {
    collectTests(op, both.getLhs(), testsReductions, match);
    collectTests(op, both.getRhs(), testsReductions, match);
    return;
  }
  auto comparison = condition.getDefiningOp<arith::CmpIOp>();
  std::optional<unsigned> loop =
      comparison ? getLoop(comparison.getRhs()) : std::nullopt;
  if (loop &&
      (op.getIteratorTypesArray()[*loop] == utils::IteratorType::parallel ||
       (testsReductions &&
        comparison.getPredicate() == arith::CmpIPredicate::eq)))
    match.tests.push_back(
        {*loop, comparison.getPredicate(), comparison.getLhs()});
  else
    match.others.push_back(condition);
}

bool readsAny(Operation &op, const DenseSet<Value> &values) {
  return op
      .walk([&](Operation *inner) {
        bool reads = llvm::any_of(inner->getOperands(),
                                  [&](Value x) { return values.contains(x); });
        return reads ? WalkResult::interrupt() : WalkResult::advance();
      })
      .wasInterrupted();
}

void findDependents(linalg::LinalgOp op, Match &match) {
  auto isTested = [&](function_ref<bool(unsigned)> uses) {
    return llvm::any_of(match.tests,
                        [&](const Test &test) { return uses(test.loop); });
  };
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
    if (isTested([&](unsigned loop) {
          return op.getMatchingIndexingMap(operand).isFunctionOfDim(loop);
        }))
      match.dependent.insert(op.getMatchingBlockArgument(operand));
  for (Operation &inner : *op.getBlock())
    for (Value result : inner.getResults())
      if (readsAny(inner, match.dependent) ||
          isTested([&](unsigned loop) { return getLoop(result) == loop; }))
        match.dependent.insert(result);
}

/// The term of a running sum or product, if `match` is one.
Value findTerm(linalg::LinalgOp op, Match &match) {
  using enum arith::CmpIPredicate;
  const Test &test = match.tests.front();
  std::optional<unsigned> loop = getLoop(test.key);
  Operation *sum = match.choice.getTrueValue().getDefiningOp();
  if (match.tests.size() != 1 || !match.others.empty() ||
      op.getNumReductionLoops() != 1 || !loop ||
      op.getIteratorTypesArray()[*loop] != utils::IteratorType::reduction ||
      !llvm::is_contained({slt, sle, sgt, sge}, test.predicate) ||
      !isa_and_present<arith::AddFOp, arith::AddIOp, arith::MulFOp,
                       arith::MulIOp>(sum))
    return {};
  for (unsigned i : {0, 1})
    if (sum->getOperand(i) == match.choice.getFalseValue() &&
        !match.dependent.contains(sum->getOperand(1 - i)))
      return sum->getOperand(1 - i);
  return {};
}

/// Whether `choice` is all that reads the total, and adds to it. Only then may
/// its terms come in another order.
bool onlyAdds(arith::SelectOp choice) {
  Value total = choice.getFalseValue();
  auto sum = choice.getTrueValue().getDefiningOp<arith::AddFOp>();
  return sum && sum->hasOneUse() && total.hasNUses(2) &&
         llvm::is_contained(sum->getOperands(), total);
}

std::optional<Match> findMatch(linalg::LinalgOp op, bool testsReductions) {
  if (op.getNumDpsInits() != 1 || op.getNumReductionLoops() == 0 ||
      !op.getIndexingMapsArray().back().isProjectedPermutation() ||
      op.getIndexingMapsArray().back().getNumResults() !=
          op.getNumParallelLoops())
    return std::nullopt;
  Match match = {
      op.getBlock()->back().getOperand(0).getDefiningOp<arith::SelectOp>()};
  if (!match.choice ||
      match.choice.getFalseValue() != op.getRegionOutputArgs().front())
    return std::nullopt;
  if (testsReductions && !onlyAdds(match.choice))
    return std::nullopt;
  collectTests(op, match.choice.getCondition(), testsReductions, match);
  findDependents(op, match);
  bool hasInnerIndex = false;
  op.getBlock()->walk([&](linalg::IndexOp index) {
    hasInnerIndex |= index->getParentOp() != op;
  });
  if (match.tests.empty() || hasInnerIndex)
    return std::nullopt;
  bool isScatter = llvm::all_of(match.tests, [&](const Test &test) {
    return test.predicate == arith::CmpIPredicate::eq &&
           !match.dependent.contains(test.key);
  });
  return isScatter || findTerm(op, match) ? std::optional(match) : std::nullopt;
}

/// Tasks share out the lines: the points of the parallel loops that are not
/// tested.
class SparseEmitter : LinalgLoops {
public:
  SparseEmitter(Builder &b, linalg::LinalgOp op, Match match)
      : LinalgLoops(b, op), match(std::move(match)) {}

  void emit(bool perElement);

private:
  void evaluatePart(bool dependent);
  Expr lookUp(Value value) { return {b, values.lookupOrDefault(value)}; }
  void scatterOne();
  void scanLine();

  Match match;
  IRMapping values;
};

/// Emits one of the two parts of the body, at the current point.
void SparseEmitter::evaluatePart(bool dependent) {
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs()) {
    Value argument = op.getMatchingBlockArgument(operand);
    if (match.dependent.contains(argument) != dependent)
      continue;
    values.map(argument, op.isScalar(operand)
                             ? operand->get()
                             : memref::LoadOp::create(b, operand->get(),
                                                      getIndices(*operand)));
  }
  for (Operation &inner : op.getBlock()->without_terminator()) {
    auto index = dyn_cast<linalg::IndexOp>(inner);
    if (dependent != (index ? match.dependent.contains(index)
                            : readsAny(inner, match.dependent)))
      continue;
    if (index)
      values.map(index.getResult(), point[index.getDim()].value());
    else
      b.clone(inner, values);
  }
}

void SparseEmitter::scatterOne() {
  evaluatePart(/*dependent=*/false);
  Expr isInside = constant(b, b.getI1Type(), 1);
  for (const Test &test : match.tests) {
    Expr key = point[test.loop] = lookUp(test.key);
    isInside = isInside & (key >= 0);
    isInside = isInside & (key < sizes[test.loop]);
  }
  ifThen(isInside, {}, [&] {
    evaluatePart(/*dependent=*/true);
    storeOutputs({lookUp(match.choice)});
  });
}

void SparseEmitter::scanLine() {
  using enum arith::CmpIPredicate;
  const Test &test = match.tests.front();
  unsigned source = *getLoop(test.key);
  Value term = findTerm(op, match);
  bool isProduct = isa<arith::MulFOp, arith::MulIOp>(
      match.choice.getTrueValue().getDefiningOp());
  auto combine = [&](Expr x, Expr y) { return isProduct ? x * y : x + y; };
  Expr sum = constant(b, term.getType(), isProduct);
  auto add = [&] {
    ifThen(point[source] < sizes[source], {sum}, [&] {
      evaluatePart(/*dependent=*/false);
      sum = combine(sum, lookUp(term));
    });
  };
  bool isInclusive = llvm::is_contained({sle, sge}, test.predicate);
  bool isReversed = llvm::is_contained({sgt, sge}, test.predicate);
  Expr length = max(sizes[source], sizes[test.loop]);
  forLoop(b, 0, length, 1, {sum}, [&](Expr step) {
    point[source] = point[test.loop] = isReversed ? length - 1 - step : step;
    if (isInclusive)
      add();
    ifThen(point[test.loop] < sizes[test.loop], {},
           [&] { storeOutputs({combine(loadOutputs().front(), sum)}); });
    if (!isInclusive)
      add();
  });
}

void SparseEmitter::emit(bool perElement) {
  SmallVector<unsigned> lines = parallels, terms = reductions;
  for (const Test &test : match.tests) {
    llvm::erase(lines, test.loop);
    llvm::erase(terms, test.loop);
  }
  int64_t length = perElement ? 1 : kRunLength;
  Expr width = lines.empty() ? indexConstant(b, 1) : sizes[lines.back()];
  ArrayRef<unsigned> rows = ArrayRef(lines).drop_back(!lines.empty());
  Expr runs = ceilDiv(width, length);
  Expr task = enterTasks(countPoints(rows) * runs);
  Expr begin = task % runs * length, end = min(begin + length, width);
  setPoint(rows, task / runs);
  auto forEachLine = [&](function_ref<void()> body) {
    forLoop(b, begin, end, 1, {}, [&](Expr line) {
      if (!lines.empty())
        point[lines.back()] = line;
      body();
    });
  };
  if (match.isScatter())
    forEachPoint(terms, {}, [&] { forEachLine([&] { scatterOne(); }); });
  else
    forEachLine([&] { scanLine(); });
}

} // namespace

void distributeSparseReduction(linalg::LinalgOp op, bool perElement) {
  for (bool testsReductions : {true, false})
    if (std::optional<Match> match = findMatch(op, testsReductions)) {
      Builder b(op.getLoc(), op);
      SparseEmitter(b, op, std::move(*match)).emit(perElement);
      return op->erase();
    }
}

} // namespace attn
