// Where a function has a kink, the rules give what PyTorch gives.

#include "lib/Gradient/ScalarAdjoints.h"

#include "lib/Emit/CheckRegions.h"
#include "lib/Gradient/Adjoints.h"

#include <numbers>

using namespace mlir;

namespace attn {

static Expr allOf(Builder &b, ArrayRef<Value> conditions) {
  Expr all = constant(b, b.getI1Type(), 1);
  for (Value condition : conditions)
    all = Expr(b, condition) & all;
  return all;
}

Expr Adjoint::resolve() const {
  return select(allOf(value.builder(), guards), value, 0);
}

Adjoint Adjoint::where(Expr guard) const {
  Adjoint narrower = *this;
  narrower.guards.push_back(guard);
  return narrower;
}

static Adjoint operator+(Adjoint lhs, Adjoint rhs) {
  Builder &b = lhs.value.builder();
  SmallVector<Value, 2> guards =
      llvm::filter_to_vector<2>(lhs.guards, [&](Value guard) {
        return llvm::is_contained(rhs.guards, guard);
      });
  for (Value shared : guards) {
    llvm::erase(lhs.guards, shared);
    llvm::erase(rhs.guards, shared);
  }
  if (!lhs.guards.empty() && !rhs.guards.empty()) {
    Expr left = allOf(b, lhs.guards);
    guards.push_back(left | allOf(b, rhs.guards));
  }
  Expr left = lhs.resolve();
  return {left + rhs.resolve(), guards};
}

ScalarAdjoints::ScalarAdjoints(Builder &b, ValueRange sources)
    : b(b), active(llvm::from_range, sources) {
  for (Operation &op :
       llvm::make_range(b.getBlock()->begin(), b.getInsertionPoint())) {
    bool depends = false;
    op.walk([&](Operation *user) {
      depends |= llvm::any_of(user->getOperands(),
                              [&](Value operand) { return wants(operand); });
    });
    if (!depends)
      continue;
    ops.push_back(&op);
    for (Value result : op.getResults())
      if (isa<FloatType>(result.getType()))
        active.insert(result);
  }
}

void ScalarAdjoints::add(Value value, Adjoint term) {
  if (!wants(value))
    return;
  term.value = term.value.to(getWideType(value.getType()));
  if (auto [sum, isFirst] = adjoints.try_emplace(value, term); !isFirst)
    sum->second = sum->second + term;
}

std::optional<Adjoint> ScalarAdjoints::of(Value value) const {
  auto found = adjoints.find(value);
  return found == adjoints.end() ? std::nullopt : std::optional(found->second);
}

LogicalResult ScalarAdjoints::sweep() {
  for (Operation *op : llvm::reverse(ops))
    for (Value result : op->getResults())
      if (std::optional<Adjoint> cotangent = of(result);
          cotangent && failed(applyRule(op, *cotangent)))
        return failure();
  return success();
}

template <typename Op, typename... Operands>
static Expr call(Expr first, Operands... others) {
  Builder &b = first.builder();
  return {b, b.createOrFold<Op>(first.value(), others.value()...)};
}

static Expr signOf(Expr x) {
  Expr negative = select(x < 0, x.like(-1), 0);
  return select(x > 0, 1, negative);
}

/// The derivative of y = f(x), if `op` is such an f.
static std::optional<Expr> findSlope(Operation *op, Expr x, Expr y) {
  using namespace math;
  using std::numbers::inv_sqrtpi, std::numbers::ln10, std::numbers::ln2;
  auto bell = [&] { return exp(-(x * x)); };
  auto root = [](Expr lhs, Expr rhs) { return sqrt(lhs * rhs); };
  return TypeSwitch<Operation *, std::optional<Expr>>(op)
      .Case([&](AbsFOp) { return signOf(x); })
      .Case([&](ExpOp) { return y; })
      .Case([&](Exp2Op) { return y * ln2; })
      .Case([&](ExpM1Op) { return exp(x); })
      .Case([&](LogOp) { return 1 / x; })
      .Case([&](Log2Op) { return 1 / (x * ln2); })
      .Case([&](Log10Op) { return 1 / (x * ln10); })
      .Case([&](Log1pOp) { return 1 / (x + 1); })
      .Case([&](SqrtOp) { return 0.5 / y; })
      .Case([&](RsqrtOp) { return y * y * y * -0.5; })
      .Case([&](CbrtOp) { return 1 / (y * y * 3); })
      .Case([&](SinOp) { return call<CosOp>(x); })
      .Case([&](CosOp) { return -call<SinOp>(x); })
      .Case([&](TanOp) { return y * y + 1; })
      .Case([&](AsinOp) { return 1 / root(1 - x, 1 + x); })
      .Case([&](AcosOp) { return -1 / root(1 - x, 1 + x); })
      .Case([&](AtanOp) { return 1 / (x * x + 1); })
      .Case([&](SinhOp) { return call<CoshOp>(x); })
      .Case([&](CoshOp) { return call<SinhOp>(x); })
      .Case([&](TanhOp) { return 1 - y * y; })
      .Case([&](AsinhOp) { return 1 / sqrt(x * x + 1); })
      .Case([&](AcoshOp) { return 1 / root(x - 1, x + 1); })
      .Case([&](AtanhOp) { return 1 / (1 - x * x); })
      .Case([&](ErfOp) { return bell() * (2 * inv_sqrtpi); })
      .Case([&](ErfcOp) { return bell() * (-2 * inv_sqrtpi); })
      .Default(std::nullopt);
}

/// `g` times the derivative of `op` by operand i, if that is one smooth
/// formula.
static std::optional<Expr> pull(Operation *op, Expr g, size_t i, Elements x,
                                Expr y) {
  using namespace arith;
  return TypeSwitch<Operation *, std::optional<Expr>>(op)
      .Case<AddFOp, ExtFOp, TruncFOp>([&](auto) { return g; })
      .Case([&](NegFOp) { return -g; })
      .Case([&](SubFOp) { return i == 0 ? g : -g; })
      .Case([&](MulFOp) { return g * x[1 - i]; })
      .Case([&](math::FmaOp) { return i == 2 ? g : g * x[1 - i]; })
      .Case([&](DivFOp) { return i == 0 ? g / x[1] : g * -(y / x[1]); })
      .Case([&](RemFOp) {
        return i == 0 ? g : g * -call<math::TruncOp>(x[0] / x[1]);
      })
      .Case([&](math::Atan2Op) {
        Expr square = x[0] * x[0];
        Expr ratio = g / (square + x[1] * x[1]);
        return i == 0 ? ratio * x[1] : -ratio * x[0];
      })
      .Default([&](Operation *) -> std::optional<Expr> {
        std::optional<Expr> slope = findSlope(op, x[0], y);
        return slope ? std::optional(g * *slope) : std::nullopt;
      });
}

LogicalResult ScalarAdjoints::applyRule(Operation *op,
                                        const Adjoint &cotangent) {
  using namespace arith;
  using namespace math;
  if (isa<FloorOp, CeilOp, RoundOp, RoundEvenOp, TruncOp>(op))
    return success();
  Expr g = cotangent.value, y = Expr(b, op->getResult(0)).to(g.type());
  Exprs x = wrap(b, op->getOperands());
  for (Expr &operand : x)
    if (isa<FloatType>(operand.type()))
      operand = operand.to(g.type());
  auto scaled = [&](Expr term) { return Adjoint{term, cotangent.guards}; };

  auto findTerm = [&](size_t i) {
    return TypeSwitch<Operation *, FailureOr<Adjoint>>(op)
        .Case([&](SelectOp) { return cotangent.where(i == 1 ? x[0] : !x[0]); })
        // Equal operands get half each.
        .Case<MaximumFOp, MinimumFOp, MaxNumFOp, MinNumFOp>([&](auto) {
          Expr loses = isa<MaximumFOp, MaxNumFOp>(op) ? x[i] < x[1 - i]
                                                      : x[i] > x[1 - i];
          if (isa<MaxNumFOp, MinNumFOp>(op))
            loses = loses | notEqual(x[i], x[i]);
          Expr half = g * 0.5;
          return scaled(select(equal(x[0], x[1]), half, g)).where(!loses);
        })
        .Case([&](ClampFOp) {
          Exprs holds = {equal(y, x[0]), x[0]<x[1], x[0]> x[2]};
          return cotangent.where(holds[i]);
        })
        .Case([&](CopySignOp) {
          Expr sign = signOf(x[0]);
          return scaled(i == 0 ? g * sign * signOf(y) : g.like(0));
        })
        .Case<PowFOp, FPowIOp>([&](auto power) {
          if (i == 1) {
            Expr isZero = equal(x[0], 0);
            Expr isFlat = isZero & (x[1] >= 0);
            return scaled(y * log(x[0]) * g).where(!isFlat);
          }
          Expr lower = call<decltype(power)>(x[0], x[1] - 1);
          Expr slope = lower * x[1].to(g.type());
          return scaled(g * slope).where(notEqual(x[1], 0));
        })

        .Default([&](Operation *) -> FailureOr<Adjoint> {
          if (std::optional<Expr> term = pull(op, g, i, x, y))
            return scaled(*term);
          return refuseGradient(op);
        });
  };
  if (op->getNumRegions() != 0)
    return refuseGradient(op) << " in scalar code";
  for (auto [i, operand] : llvm::enumerate(op->getOperands())) {
    if (!wants(operand))
      continue;
    FailureOr<Adjoint> term = findTerm(i);
    if (failed(term))
      return failure();
    // These slopes may be infinite where g is 0, as in a saturated sigmoid.
    bool isSteep =
        isa<ExpOp, Exp2Op, ExpM1Op, LogOp, Log2Op, Log10Op, Log1pOp, SqrtOp,
            RsqrtOp, PowFOp>(op) ||
        (isa<DivFOp>(op) && !matchPattern(x[1].value(), m_Constant()));
    add(operand, isSteep ? term->where(notEqual(g, 0)) : *term);
  }
  return success();
}

void copyScalarCode(Builder &b, Block &block, IRMapping &values) {
  for (Operation &op : block.without_terminator()) {
    if (isa<RequireOp>(op) || op.hasAttr(kCheckAttr))
      continue;
    auto branch = dyn_cast<scf::IfOp>(op);
    if (!branch) {
      b.clone(op, values);
      continue;
    }
    if (op.getNumResults() == 0)
      continue;
    // Reads are clamped and divisions are total, so either side is safe to run.
    copyScalarCode(b, *branch.thenBlock(), values);
    copyScalarCode(b, *branch.elseBlock(), values);
    auto copyOf = [&](Value x) { return Expr(b, values.lookupOrDefault(x)); };
    for (auto [result, first, second] :
         llvm::zip_equal(op.getResults(), branch.thenYield().getOperands(),
                         branch.elseYield().getOperands()))
      values.map(result, select(copyOf(branch.getCondition()), copyOf(first),
                                copyOf(second))
                             .value());
  }
}

void eraseUnusedCode(Block &block) {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::drop_begin(llvm::reverse(block))))
    if (op.use_empty() && op.getNumResults() > 0)
      op.erase();
}

} // namespace attn
