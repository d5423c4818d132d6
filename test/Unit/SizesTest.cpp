// Checks the algebra of sizes against integers, and the view walker against
// where elements really lie.

#include "dialect/AttnDialect.h"
#include "lib/Sizes/FunctionSizes.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Parser/Parser.h"

#include <random>

using namespace mlir;
using namespace attn;
using enum SizeAlgebra::Kind;

static int failures = 0;
// NOLINTNEXTLINE(bugprone-random-generator-seed): each run is to be the same.
static std::mt19937 generator(0);

static void expect(bool holds, const Twine &claim) {
  if (!holds && failures++ < 10)
    llvm::errs() << "failed: " << claim << "\n";
}

static int64_t draw(int64_t lowest, int64_t highest) {
  return lowest + static_cast<int64_t>(generator() % (highest - lowest + 1));
}

/// A polynomial in the symbols 0 to 2.
static Size drawSize(int64_t lowestCoefficient = -3) {
  Size sum;
  for (int64_t terms = draw(1, 3); terms > 0; --terms) {
    Size term = draw(lowestCoefficient, 3);
    for (int64_t degree = draw(0, 2); degree > 0; --degree)
      term = term * Size::symbol(draw(0, 2));
    sum = sum + term;
  }
  return sum;
}

static int64_t valueAt(const Size &size, ArrayRef<int64_t> point) {
  int64_t sum = 0;
  for (auto [monomial, term] : size.terms()) {
    for (unsigned number : monomial)
      term *= point[number];
    sum += term;
  }
  return sum;
}

static void testPolynomials() {
  for (int i = 0; i < 500; ++i) {
    Size x = drawSize(), y = drawSize();
    std::array point = {draw(-9, 9), draw(-9, 9), draw(-9, 9)};
    int64_t left = valueAt(x, point), right = valueAt(y, point);
    expect(valueAt(x + y, point) == left + right, "sums");
    expect(valueAt(x - y, point) == left - right, "differences");
    expect(valueAt(x * y, point) == left * right, "products");
    expect(y == 0 || (x * y).dividedBy(y) == x, "a factor divides its product");
    if (std::optional<Size> quotient = x.dividedBy(y))
      expect(right != 0 ? valueAt(*quotient, point) == left / right : left == 0,
             "quotients");
  }
  Size n = Size::symbol(0), m = Size::symbol(1);
  expect(!n.dividedBy(0) && !Size(0).dividedBy(0), "nothing divides by 0");
  expect(!(n * 3).dividedBy(2), "coefficients are whole");
  expect((n * m * 2 + m + n + 5).quotient(n) == m * 2 + 1, "remainders drop");
}

static void testLimits() {
  Size lost = Size(INT64_MAX) + 1, power = Size::symbol(0);
  for (size_t degree = 1; degree <= Size::kMaxDegree; ++degree) {
    expect(!power.isLost(), "a low degree is kept");
    power = power * Size::symbol(0);
  }
  for (const Size &size :
       {lost, power, Size(INT64_MAX) * 2, lost * 0, 1 - lost})
    expect(size.isLost() && size != 0 && size != Size(size) &&
               !size.asConstant() && !size.dividedBy(1) &&
               !Size(0).dividedBy(size),
           "a lost size is no number");
}

static void testEquations() {
  SizeAlgebra algebra;
  Size total = algebra.declare(Dimension), past = algebra.declare(Dimension);
  Size tokens = algebra.declare(Dimension), shift = algebra.declare(Integer);
  expect(!algebra.isNonNegative(total - past), "sizes begin unrelated");
  algebra.equate(past, total - tokens);
  expect(algebra.resolve(total) == past + tokens, "solutions keep their signs");
  expect(algebra.isNonNegative(total - past), "an equation gives a sign");
  expect(!algebra.isNonNegative(shift) && !algebra.isOfDimensions(shift),
         "an integer is unknown");
  algebra.equate(tokens, shift * -1);
  expect(algebra.resolve(shift) == 0 - tokens, "a computed size goes first");
  algebra.equate(past * past, tokens * tokens);
  expect(algebra.resolve(past - tokens) != 0, "squares are not solved");
}

/// Whatever the algebra says of an op must be what upstream folds it to.
static void testOps(MLIRContext &context) {
  using namespace arith;
  Block ops;
  attn::Builder b(UnknownLoc::get(&context), &context);
  b.setInsertionPointToStart(&ops);
  Value x = ops.addArgument(b.getI64Type(), b.getLoc());
  Value y = ops.addArgument(b.getI64Type(), b.getLoc());
  [&]<typename... Ops>(std::tuple<Ops...>) {
    (Ops::create(b, x, y), ...);
  }(std::tuple<AddIOp, SubIOp, MulIOp, DivSIOp, DivUIOp, FloorDivSIOp, RemSIOp,
               RemUIOp, MinSIOp, MaxSIOp, MinUIOp, MaxUIOp, AndIOp>());
  for (uint64_t i = 0; i < static_cast<uint64_t>(CmpIPredicate::ult); ++i)
    CmpIOp::create(b, *symbolizeCmpIPredicate(i), x, y);

  SizeAlgebra algebra;
  for (SizeAlgebra::Kind kind : {Dimension, Count, Integer})
    algebra.declare(kind);
  for (Operation &op : ops) {
    std::string name = op.getName().getStringRef().str();
    int decided = 0;
    for (int i = 0; i < 300; ++i) {
      Size rhs = drawSize(-1);
      Size lhs = i % 2 == 0 ? rhs * drawSize(-1) : rhs + draw(-1, 1);
      std::optional<Size> result = algebra.evaluate(&op, {lhs, rhs});
      std::array point = {draw(0, 5), draw(0, 5), draw(-5, 5)};
      OwningOpRef<Operation *> copy = op.clone();
      SmallVector<OpFoldResult> folded;
      if (!result || valueAt(rhs, point) == 0 ||
          failed((*copy)->fold({b.getI64IntegerAttr(valueAt(lhs, point)),
                                b.getI64IntegerAttr(valueAt(rhs, point))},
                               folded)) ||
          !isa<Attribute>(folded.front()))
        continue;
      ++decided;
      APInt number = cast<IntegerAttr>(cast<Attribute>(folded[0])).getValue();
      expect(valueAt(*result, point) ==
                 (isa<CmpIOp>(op) ? number.isOne() : number.getSExtValue()),
             name);
    }
    expect(decided > 0, name + " is sometimes decided");
  }
}

static void testRefinement() {
  using Groups = SmallVector<ReassociationIndices>;
  Size n = Size::symbol(0);
  std::optional<Refinement> fine = Refinement::find({n * 6, 4}, {n, 2, 1, 12});
  expect(fine && fine->pieces == Sizes{n, 2, 1, 3, 4} &&
             fine->from == Groups{{0, 1, 2, 3}, {4}} &&
             fine->to == Groups{{0}, {1}, {2}, {3, 4}},
         "two shapes share a finer one");
  expect(!Refinement::find({2, 3}, {3, 2}), "these do not");
  expect(!Refinement::find({n, 2}, {n, 4}), "nor do two counts");
}

static constexpr StringLiteral kViews = R"mlir(
func.func @views(%x: tensor<?x1x3x?x8xf32>, %out: tensor<?x?x1x3x8xf32>)
    -> tensor<?x?x6x4xf32> {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %b = tensor.dim %x, %c0 : tensor<?x1x3x?x8xf32>
  %n = tensor.dim %x, %c3 : tensor<?x1x3x?x8xf32>
  %0 = linalg.transpose ins(%x : tensor<?x1x3x?x8xf32>)
         outs(%out : tensor<?x?x1x3x8xf32>) permutation = [0, 3, 1, 2, 4]
  %1 = tensor.collapse_shape %0 [[0, 1], [2, 3, 4]]
         : tensor<?x?x1x3x8xf32> into tensor<?x24xf32>
  %2 = arith.negf %1 : tensor<?x24xf32>
  %3 = tensor.expand_shape %2 [[0, 1], [2]] output_shape [%b, %n, 24]
         : tensor<?x24xf32> into tensor<?x?x24xf32>
  %4 = tensor.expand_shape %3 [[0], [1], [2, 3]] output_shape [%b, %n, 6, 4]
         : tensor<?x?x24xf32> into tensor<?x?x6x4xf32>
  return %4 : tensor<?x?x6x4xf32>
})mlir";

static void testViews(MLIRContext &context) {
  using Axes = SmallVector<ReassociationIndices>;
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(kViews, &context);
  func::FuncOp function = *module->getOps<func::FuncOp>().begin();
  SmallVector<Operation *> ops;
  for (Operation &op : function.front())
    if (llvm::any_of(op.getResultTypes(), llvm::IsaPred<TensorType>))
      ops.push_back(&op);

  ViewWalker walker(function.getArgument(0));
  auto next = [&](size_t i) { return walker.down(ops[i]->getOpOperand(0)); };
  walker = next(0).value();
  expect(walker.getLayout() == SmallVector<int64_t>{0, 2, 3, 1, 4}, "layouts");
  walker = next(1).value();
  expect(walker.getAxes() == Axes{{0, 3}, {1, 2, 4}}, "axes join");
  expect(!walker.getLayout(), "joined axes are no layout");
  walker = next(2).value();
  expect(!walker.up(), "a negation is no view");
  walker = next(3).value();
  expect(walker.getAxes() == Axes{{0}, {3}, {1, 2, 4}}, "axes part");
  expect(!next(4), "an axis is not cut in two");
  expect(ViewWalker(ops[4]->getResult(0)).up().value().getAxes() ==
             Axes{{0}, {1}, {2, 3}},
         "up an expansion, axes join");

  FunctionSizes sizes(function);
  walker = ViewWalker(function.getArgument(0), &sizes);
  for (size_t i : llvm::seq(ops.size()))
    walker = next(i).value();
  expect(walker.getParts().back() == ViewWalker::Parts{{4, 1, 4}} &&
             atRows(walker.getParts()) == ViewWalker::Parts{{1}, {2}, {4, 4}},
         "with sizes, an axis is cut");
  expect(walker.up().value().getParts().back() ==
             ViewWalker::Parts{{1}, {2}, {4}},
         "and joined again");

  auto number = [&](OpFoldResult size) { return sizes.of(size); };
  Size i = Size::symbol(10), j = Size::symbol(11);
  Size n = sizes.of(Extent(function.getArgument(0), 3));
  expect(findSourcePoint<Size>(ops[3], {i, j, 5}, number) ==
             Sizes{i * n + j, 5},
         "points are row-major");
  expect(findSourcePoint<Size>(ops[0], {i, j, 0, 1, 2}, number) ==
             Sizes{i, 0, 1, j, 2},
         "points are transposed");
  expect(!findSourcePoint<Size>(ops[1], {i, j}, number), "joins need division");
}

int main() {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<arith::ArithDialect, func::FuncDialect,
                      linalg::LinalgDialect, tensor::TensorDialect>();
  testPolynomials();
  testLimits();
  testEquations();
  testOps(context);
  testRefinement();
  testViews(context);
  return failures == 0 ? 0 : 1;
}
