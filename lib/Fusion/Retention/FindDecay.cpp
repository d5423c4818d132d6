#include "lib/Fusion/Retention/FindDecay.h"

#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/SizeAlgebra.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// Longer expressions are left alone, since one that shares its operands can
/// double in size at each step.
static constexpr unsigned kMaxSteps = 4096;

static Value yieldedBy(Region &region) {
  return region.front().getTerminator()->getOperand(0);
}

//===----------------------------------------------------------------------===//
// The score as a product
//===----------------------------------------------------------------------===//

namespace {

struct Factor {
  Value value;
  bool divides = false;
};

} // namespace

/// The factors of a score, and in `number` the product of the constant ones.
static SmallVector<Factor> factorize(Value score, double &number) {
  SmallVector<Factor> factors, stack = {{score}};
  for (unsigned steps = 0; !stack.empty(); ++steps) {
    auto [value, divides] = stack.pop_back_val();
    value = skipConversions(value);
    Operation *op = steps < kMaxSteps ? value.getDefiningOp() : nullptr;
    if (std::optional<double> known = asNumber(value)) {
      number = divides ? number / *known : number * *known;
    } else if (isa_and_present<arith::NegFOp>(op)) {
      number = -number;
      stack.push_back({op->getOperand(0), divides});
    } else if (isa_and_present<arith::MulFOp, arith::DivFOp>(op)) {
      stack.push_back({op->getOperand(0), divides});
      stack.push_back({op->getOperand(1), divides != isa<arith::DivFOp>(op)});
    } else {
      factors.push_back({value, divides});
    }
  }
  return factors;
}

//===----------------------------------------------------------------------===//
// Values as polynomials
//===----------------------------------------------------------------------===//

namespace {

/// The symbols that the regions of one attention share. Positions and sizes are
/// the algebra's dimensions; any other value that ignores the key is opaque.
struct Symbols {
  Size declare(Value value, SizeAlgebra::Kind kind) {
    values.push_back(value);
    return algebra.declare(kind);
  }
  Size of(Value value, SizeAlgebra::Kind kind) {
    Value *known = llvm::find(values, value);
    return known == values.end() ? declare(value, kind)
                                 : Size::symbol(known - values.begin());
  }

  SizeAlgebra algebra;
  SmallVector<Value> values;
};

class PolynomialReader {
public:
  PolynomialReader(Region &region, unsigned rank, Symbols &symbols,
                   const Size &query, const Size &key)
      : values(region, rank), region(region), symbols(symbols),
        known{{values.getQuery(), query}, {values.getKey(), key}} {}

  std::optional<Size> read(Value value);
  /// What is not negative exactly where `condition` equals `holds`.
  std::optional<Size> readCondition(Value condition, bool holds);
  bool isOwn(Value value) const { return value.getParentRegion() == &region; }
  bool usesPositions(Value value) {
    return isOwn(value) &&
           (values.usesKey(value) || values.uses(value, values.getQuery()));
  }

  RegionValues values;

private:
  std::optional<Size> expand(Value value);
  std::optional<Size> expandProduct(Operation *op);
  std::optional<Size> expandChoice(Operation *op);
  Size opaque(Value value) {
    return symbols.of(value, SizeAlgebra::Kind::Integer);
  }

  Region &region;
  Symbols &symbols;
  DenseMap<Value, std::optional<Size>> known;
};

} // namespace

std::optional<Size> PolynomialReader::read(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  std::optional<Size> form = expand(value);
  if (form && !form->isModest())
    form.reset();
  if (!form && isOwn(value) && !values.usesKey(value))
    form = opaque(value);
  return known[value] = form;
}

std::optional<Size> PolynomialReader::expand(Value value) {
  if (std::optional<double> number = asNumber(value);
      number && std::abs(*number) <= kMaxSize && *number == std::trunc(*number))
    return static_cast<int64_t>(*number);
  if (Value capture = values.getCapture(value))
    return read(capture);
  Operation *op = value.getDefiningOp();
  // Positions would wrap around, or be rounded, in a narrower type.
  Type type = value.getType();
  bool isWide = type.isIndex() ||
                (type.isIntOrFloat() && type.getIntOrFloatBitWidth() >= 32);
  if (!op || !isWide ||
      (isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::TruncIOp>(op) &&
       !values.isAlwaysKnown(value)))
    return std::nullopt;
  if (isa<tensor::DimOp>(op))
    return symbols.of(value, SizeAlgebra::Kind::Dimension);
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp, arith::SIToFPOp,
          arith::ExtFOp, arith::TruncFOp>(op))
    return read(op->getOperand(0));
  if (isa<arith::MulIOp, arith::MulFOp, arith::DivFOp>(op))
    return expandProduct(op);
  if (!isa<arith::AddIOp, arith::AddFOp, arith::SubIOp, arith::SubFOp,
           arith::NegFOp>(op))
    return expandChoice(op);
  std::optional<Size> lhs =
      isa<arith::NegFOp>(op) ? 0 : read(op->getOperand(0));
  std::optional<Size> rhs = read(op->getOperands().back());
  if (!lhs || !rhs)
    return std::nullopt;
  return isa<arith::AddIOp, arith::AddFOp>(op) ? *lhs + *rhs : *lhs - *rhs;
}

/// A factor of a position stays whole, so that the decay can use its value.
std::optional<Size> PolynomialReader::expandProduct(Operation *op) {
  Value x = op->getOperand(0), factor = op->getOperand(1);
  if (isa<arith::DivFOp>(op)) {
    if (!usesPositions(x) || usesPositions(factor))
      return std::nullopt;
    Builder b(op->getLoc(), op);
    factor = 1 / Expr(b, factor);
  } else if (usesPositions(factor)) {
    std::swap(x, factor);
  }
  std::optional<Size> lhs = read(x), rhs = read(factor);
  if (!lhs || !rhs)
    return std::nullopt;
  bool staysWhole =
      usesPositions(x) && !usesPositions(factor) && !rhs->asConstant();
  return *lhs * (staysWhole ? opaque(factor) : *rhs);
}

/// Graphs keep the age of a hidden key from being negative, lest its power
/// overflow. For the visible keys that changes nothing.
std::optional<Size> PolynomialReader::expandChoice(Operation *op) {
  SizeAlgebra &algebra = symbols.algebra;
  if (auto select = dyn_cast<arith::SelectOp>(op)) {
    for (bool holds : {true, false})
      if (std::optional<Size> form =
              readCondition(select.getCondition(), holds);
          form && algebra.isNonNegative(*form))
        return read(holds ? select.getTrueValue() : select.getFalseValue());
    return std::nullopt;
  }
  bool isAbs = isa<math::AbsFOp, math::AbsIOp>(op);
  bool isMin = isa<arith::MinSIOp, arith::MinNumFOp, arith::MinimumFOp>(op);
  if (!isAbs && !isMin &&
      !isa<arith::MaxSIOp, arith::MaxNumFOp, arith::MaximumFOp>(op))
    return std::nullopt;
  std::optional<Size> lhs = read(op->getOperand(0));
  std::optional<Size> rhs =
      isAbs && lhs ? 0 - *lhs : read(op->getOperands().back());
  if (!lhs || !rhs)
    return std::nullopt;
  if (algebra.isNonNegative(*lhs - *rhs))
    return isMin ? rhs : lhs;
  if (algebra.isNonNegative(*rhs - *lhs))
    return isMin ? lhs : rhs;
  return std::nullopt;
}

/// What a comparison gives for two small numbers.
static bool compare(Operation *op, unsigned lhs, unsigned rhs) {
  if (auto integers = dyn_cast<arith::CmpIOp>(op))
    return arith::applyCmpPredicate(integers.getPredicate(), APInt(8, lhs),
                                    APInt(8, rhs));
  return arith::applyCmpPredicate(cast<arith::CmpFOp>(op).getPredicate(),
                                  APFloat(1.0 * lhs), APFloat(1.0 * rhs));
}

std::optional<Size> PolynomialReader::readCondition(Value condition,
                                                    bool holds) {
  Operation *op = condition.getDefiningOp();
  if (isa_and_present<arith::XOrIOp>(op) && asNumber(op->getOperand(1)) == -1)
    return readCondition(op->getOperand(0), !holds);
  // Only an order tells "above" from "below".
  if (!isa_and_present<arith::CmpIOp, arith::CmpFOp>(op) ||
      compare(op, 1, 0) == compare(op, 0, 1))
    return std::nullopt;
  auto mayBeNegative = [&](Value x) {
    return values.getBounds(x).smin().isNegative();
  };
  // To an unsigned order, 255 in 8 bits is large. To a signed one it is −1.
  if (isa<arith::CmpIOp>(op) && compare(op, 255, 0) == compare(op, 1, 0) &&
      llvm::any_of(op->getOperands(), mayBeNegative))
    return std::nullopt;
  std::optional<Size> lhs = read(op->getOperand(0));
  std::optional<Size> rhs = read(op->getOperand(1));
  if (!lhs || !rhs || !symbols.algebra.isOfDimensions(*lhs) ||
      !symbols.algebra.isOfDimensions(*rhs))
    return std::nullopt;
  Size excess = compare(op, 1, 0) == holds ? *lhs - *rhs : *rhs - *lhs;
  return compare(op, 0, 0) == holds ? excess : excess - 1;
}

//===----------------------------------------------------------------------===//
// The decay
//===----------------------------------------------------------------------===//

static llvm::Error refuse(const Twine &why) {
  return llvm::createStringError(why);
}

/// The last operand of such an op is the exponent.
static bool isPower(Operation *op) {
  return isa_and_present<math::ExpOp, math::Exp2Op, math::PowFOp,
                         math::FPowIOp>(op);
}

/// With the key written as `query + offset − age`, each exponent must be
/// `rate · age` plus terms that ignore the age.
class DecayFinder {
public:
  explicit DecayFinder(AttentionOp op)
      : op(op), b(op.getLoc(), op.getScore().front().getTerminator()),
        query(symbols.declare({}, SizeAlgebra::Kind::Dimension)),
        age(symbols.declare({}, SizeAlgebra::Kind::Dimension)) {}

  llvm::Expected<CausalDecay> run();

private:
  std::optional<Size> findOffset();
  llvm::Error addPower(const Factor &factor, PolynomialReader &score);
  Expr emitRate(const Size &rate, Type type);

  AttentionOp op;
  Builder b;
  Symbols symbols;
  Size query, age;
  CausalDecay decay;
};

/// Query i must see just the keys up to i + offset.
std::optional<Size> DecayFinder::findOffset() {
  if (op.getMask().empty())
    return std::nullopt;
  PolynomialReader mask(op.getMask(), op.getRank(), symbols, query,
                        query - age);
  std::optional<Size> offset;
  SetVector<Value> conditions;
  conditions.insert(yieldedBy(op.getMask()));
  for (size_t i = 0; i < conditions.size(); ++i) {
    if (auto both = conditions[i].getDefiningOp<arith::AndIOp>()) {
      conditions.insert_range(both.getOperands());
      continue;
    }
    std::optional<Size> form = mask.readCondition(conditions[i], true);
    if (!form || (offset && *form - age != *offset))
      return std::nullopt;
    offset = *form - age;
  }
  for (const Size::Monomial &term : llvm::make_first_range(offset->terms()))
    if (term.size() > 1 || (!term.empty() && !symbols.values[term.front()]))
      return std::nullopt;
  return offset;
}

Expr DecayFinder::emitRate(const Size &rate, Type type) {
  std::optional<Expr> sum;
  for (const auto &[monomial, coefficient] : rate.terms()) {
    Expr term = constant(b, type, coefficient);
    for (unsigned number : monomial)
      term = term * Expr(b, symbols.values[number]).to(type);
    sum = sum ? *sum + term : term;
  }
  return sum ? *sum : constant(b, type, 0);
}

llvm::Error DecayFinder::addPower(const Factor &factor,
                                  PolynomialReader &score) {
  Operation *power = factor.value.getDefiningOp();
  if (!isPower(power))
    return refuse("a factor that depends on the key is no power");
  SmallVector<Value> operands(power->getOperands());
  std::optional<Size> exponent = score.read(operands.back());
  Size rate = exponent ? exponent->quotient(age) : Size();
  auto isFixed = [&](unsigned number) {
    Value value = symbols.values[number];
    return value && score.isOwn(value) && !score.usesPositions(value);
  };
  if (!exponent || (operands.size() == 2 && score.usesPositions(operands[0])) ||
      !llvm::all_of(rate.terms(), [&](const auto &term) {
        return llvm::all_of(term.first, isFixed);
      }))
    return refuse("a power does not change by one factor from key to key");
  bool isOneOnDiagonal = *exponent == rate * age;
  if (!isOneOnDiagonal)
    decay.diagonal = std::nullopt;

  // The γ of γ^age, or of exp(age · log γ).
  decay.base = {};
  if (++decay.powers == 1 && !factor.divides && isOneOnDiagonal) {
    if (operands.size() == 2 && rate == 1)
      decay.base = operands[0];
    for (auto [number, value] : llvm::enumerate(symbols.values))
      if (isa<math::ExpOp>(power) && rate == Size::symbol(number))
        if (auto log = skipConversions(value).getDefiningOp<math::LogOp>())
          decay.base = log.getOperand();
  }

  Type given = operands.back().getType();
  Type type = isa<FloatType>(given) ? given : b.getF32Type();
  Expr steps = Expr(b, score.values.getKey()).to(type);
  operands.back() =
      (steps * emitRate(factor.divides ? 0 - rate : rate, type)).to(given);
  Expr value(b,
             clone(b, power, power->getResultTypes(), operands)->getResult(0));
  decay.factor = Expr(b, decay.factor) * value.toF32();
  return llvm::Error::success();
}

llvm::Expected<CausalDecay> DecayFinder::run() {
  std::optional<Size> offset = findOffset();
  if (!offset)
    return refuse("the mask is not just causal");
  // The kernel walks every position up to the last query's.
  for (const auto &[sizes, number] : offset->terms())
    if (std::abs(number) > (sizes.empty() ? 1 << 16 : 1))
      return refuse("the causal mask's offset is too large");
  decay.op = op;
  decay.offset = *offset;
  decay.symbols = symbols.values;

  PolynomialReader score(op.getScore(), op.getRank(), symbols, query,
                         query + *offset - age);
  double number = 1;
  SmallVector<Factor> factors = factorize(yieldedBy(op.getScore()), number);
  decay.diagonal = number;
  decay.factor = f32Constant(b, 1);
  auto usesScore = [&](const Factor &factor) {
    return score.values.usesScore(factor.value);
  };
  auto ofScore = llvm::filter_to_vector(factors, usesScore);
  if (ofScore.size() != 1 || ofScore[0].divides ||
      !isa<BlockArgument>(ofScore[0].value))
    return refuse("the scores are not linear in Q Kᵀ");
  llvm::erase_if(factors, usesScore);
  for (const Factor &factor : factors) {
    Operation *power = factor.value.getDefiningOp();
    if (score.values.usesKey(factor.value)) {
      if (llvm::Error error = addPower(factor, score))
        return error;
    } else if (!isPower(power) ||
               score.read(power->getOperands().back()) != 0) {
      decay.diagonal = std::nullopt;
    }
  }
  // Any number to the power of 0 is 1, even if its logarithm is −inf.
  Expr isNow = equal(Expr(b, score.values.getKey()), 0);
  if (decay.powers > 0)
    decay.factor = select(isNow, 1, Expr(b, decay.factor));
  return decay;
}

llvm::Expected<CausalDecay> CausalDecay::find(AttentionOp op) {
  if (op.getSegments() || op.getReduction())
    return refuse("the scores are not linear in Q Kᵀ");
  // A mask alone is a decay by γ = 1.
  if (op.getScore().empty() && !op.getMask().empty()) {
    Builder b(op.getLoc(), op.getContext());
    Block *score =
        b.createBlock(&op.getScore(), {}, b.getF32Type(), b.getLoc());
    for (Type type : op.getMask().getArgumentTypes())
      score->addArgument(type, b.getLoc());
    YieldOp::create(b, score->getArgument(0));
  }
  if (op.getScore().empty())
    return refuse("there is no causal mask");
  return DecayFinder(op).run();
}

Expr CausalDecay::emitOffset(Builder &b) const {
  return emitSize(b, offset,
                  [&](unsigned number) { return Expr(b, symbols[number]); });
}

bool CausalDecay::hasBase(Value gamma) const {
  std::optional<double> number = asNumber(gamma);
  if (powers == 0 || !base)
    return powers == 0 && number == 1;
  AttentionOp attention = op;
  RegionValues values(attention.getScore(), attention.getRank());
  Value own = skipConversions(base);
  auto read = own.getDefiningOp<ReadOp>();
  if (!read)
    return number ? number == asNumber(own) : values.getCapture(own) == gamma;
  ArrayRef<BlockArgument> batch = values.getCoordinates().drop_back(2);
  return values.getCapture(read.getTable()) == gamma &&
         llvm::equal(read.getIndices(),
                     batch.take_back(read.getIndices().size()),
                     [](Value index, Value own) { return index == own; });
}

void CausalDecay::moveInto(Region &decay) {
  unsigned query = op.getRank() - 1;
  decay.takeBody(op.getScore());
  Block &body = decay.front();
  body.getTerminator()->setOperand(0, factor);
  for (Operation &inner : llvm::make_early_inc_range(llvm::reverse(body)))
    if (isOpTriviallyDead(&inner))
      inner.erase();
  body.eraseArgument(query);
  body.eraseArgument(0);
}

} // namespace attn
