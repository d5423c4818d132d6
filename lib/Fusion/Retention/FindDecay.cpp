#include "lib/Fusion/Retention/FindDecay.h"

#include "lib/Fusion/ScalarRegions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// Longer expressions are left alone, since one that shares its operands can
/// double in size at each step.
static constexpr unsigned kMaxSteps = 4096;

static Value skipConversions(Value value) {
  while (isa_and_present<arith::ExtFOp, arith::TruncFOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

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

/// The score is 0 unless `condition` equals `holds`.
struct Gate {
  Value condition;
  bool holds;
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

/// The condition that keeps `value` from being `hidden`.
static std::optional<Gate> findGate(Value value, double hidden) {
  Operation *op = skipConversions(value).getDefiningOp();
  if (auto select = dyn_cast_if_present<arith::SelectOp>(op)) {
    if (asNumber(select.getFalseValue()) == hidden)
      return Gate{select.getCondition(), true};
    if (asNumber(select.getTrueValue()) == hidden)
      return Gate{select.getCondition(), false};
  }
  if (hidden != 0) {
    if (!isa_and_present<arith::AddFOp>(op))
      return std::nullopt;
    std::optional<Gate> left = findGate(op->getOperand(0), hidden);
    return left ? left : findGate(op->getOperand(1), hidden);
  }
  if (isa_and_present<arith::UIToFPOp>(op) &&
      op->getOperand(0).getType().isInteger(1))
    return Gate{op->getOperand(0), true};
  if (isa_and_present<math::ExpOp, math::Exp2Op>(op))
    return findGate(op->getOperand(0), -INFINITY);
  return std::nullopt;
}

static bool peelOneZero(AttentionOp op) {
  RegionValues values(op.getScore(), op.getRank());
  double number = 1;
  for (auto [value, divides] : factorize(yieldedBy(op.getScore()), number)) {
    std::optional<Gate> gate = divides ? std::nullopt : findGate(value, 0);
    if (!gate || values.usesScore(gate->condition) || asNumber(gate->condition))
      continue;
    Builder b(op.getLoc(), op.getScore().front().getTerminator());
    Expr condition(b, gate->condition);
    addToMask(op, (gate->holds ? condition : !condition).value());
    // Where the score still matters, the condition is known.
    b.setInsertionPointToStart(&op.getScore().front());
    gate->condition.replaceAllUsesWith(condition.like(gate->holds));
    simplifyRegions(op);
    return true;
  }
  return false;
}

void peelZeros(AttentionOp op) {
  while (!op.getScore().empty() && peelOneZero(op)) {
  }
}

//===----------------------------------------------------------------------===//
// Linear forms
//===----------------------------------------------------------------------===//

/// lhs + weight · rhs
static LinearForm combine(LinearForm lhs, const LinearForm &rhs,
                          double weight) {
  for (auto [value, number] : rhs)
    lhs[value] += weight * number;
  lhs.remove_if([](const auto &term) { return term.second == 0; });
  return lhs;
}

static LinearForm termOf(Value value, double number = 1) {
  LinearForm form;
  if (number != 0)
    form[value] = number;
  return form;
}

static std::optional<double> asNumber(const LinearForm &form) {
  if (form.size() > form.count(Value()))
    return std::nullopt;
  return form.lookup(Value());
}

namespace {

/// Reads the values of one region as linear forms in the query, the key and
/// sizes of tensors. Forms name the first two `query` and `key`, so that those
/// of different regions can be compared.
class FormReader {
public:
  FormReader(Region &region, unsigned rank, Value query, Value key)
      : values(region, rank), query(query), key(key) {}

  std::optional<LinearForm> read(Value value);
  /// The form that is not negative exactly where `condition` equals `holds`.
  std::optional<LinearForm> readCondition(Value condition, bool holds);

  RegionValues values;
  /// If set, a form that is known not to be negative.
  std::optional<LinearForm> age;

private:
  std::optional<LinearForm> readOp(Operation *op);
  std::optional<LinearForm> readChoice(Operation *op);
  bool isNotNegative(const LinearForm &form) const {
    return age && asNumber(combine(form, *age, -1)).value_or(-1) >= 0;
  }

  Value query, key;
  unsigned steps = 0;
};

} // namespace

std::optional<LinearForm> FormReader::read(Value value) {
  if (std::optional<double> number = asNumber(value))
    return termOf({}, *number);
  if (value == values.getQuery() || value == values.getKey())
    return termOf(value == values.getKey() ? key : query);
  if (Value capture = values.getCapture(value))
    return read(capture);
  Operation *op = value.getDefiningOp();
  // Positions would wrap around, or be rounded, in a narrower type.
  Type type = value.getType();
  bool isWide = type.isIndex() ||
                (type.isIntOrFloat() && type.getIntOrFloatBitWidth() >= 32);
  if (!op || !isWide || ++steps > kMaxSteps)
    return std::nullopt;
  if (isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::TruncIOp>(op) &&
      !values.isAlwaysKnown(value))
    return std::nullopt;
  return isa<tensor::DimOp>(op) ? termOf(value) : readOp(op);
}

std::optional<LinearForm> FormReader::readOp(Operation *op) {
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp, arith::SIToFPOp,
          arith::ExtFOp, arith::TruncFOp>(op))
    return read(op->getOperand(0));
  if (isa<arith::NegFOp>(op)) {
    std::optional<LinearForm> operand = read(op->getOperand(0));
    return operand ? combine({}, *operand, -1) : operand;
  }
  if (!isa<arith::AddIOp, arith::AddFOp, arith::SubIOp, arith::SubFOp,
           arith::MulIOp, arith::MulFOp>(op))
    return readChoice(op);

  std::optional<LinearForm> lhs = read(op->getOperand(0));
  std::optional<LinearForm> rhs = read(op->getOperand(1));
  if (!lhs || !rhs)
    return std::nullopt;
  if (!isa<arith::MulIOp, arith::MulFOp>(op))
    return combine(*lhs, *rhs, isa<arith::AddIOp, arith::AddFOp>(op) ? 1 : -1);
  if (asNumber(*lhs))
    std::swap(lhs, rhs);
  std::optional<double> number = asNumber(*rhs);
  return number ? combine({}, *lhs, *number) : std::optional<LinearForm>();
}

/// Graphs keep the age of a hidden key from being negative, lest its power
/// overflow. For the visible keys that changes nothing.
std::optional<LinearForm> FormReader::readChoice(Operation *op) {
  if (auto select = dyn_cast<arith::SelectOp>(op)) {
    for (bool holds : {true, false})
      if (auto form = readCondition(select.getCondition(), holds);
          form && isNotNegative(*form))
        return read(holds ? select.getTrueValue() : select.getFalseValue());
    return std::nullopt;
  }
  bool isAbs = isa<math::AbsFOp, math::AbsIOp>(op);
  bool isMin = isa<arith::MinSIOp, arith::MinNumFOp, arith::MinimumFOp>(op);
  if (!isAbs && !isMin &&
      !isa<arith::MaxSIOp, arith::MaxNumFOp, arith::MaximumFOp>(op))
    return std::nullopt;
  std::optional<LinearForm> lhs = read(op->getOperand(0));
  std::optional<LinearForm> rhs =
      isAbs ? LinearForm() : read(op->getOperand(1));
  if (!lhs || !rhs)
    return std::nullopt;
  if (isNotNegative(combine(*lhs, *rhs, -1)))
    return isMin ? rhs : lhs;
  if (isNotNegative(combine(*rhs, *lhs, -1)))
    return isAbs ? combine({}, *lhs, -1) : isMin ? lhs : rhs;
  return std::nullopt;
}

std::optional<LinearForm> FormReader::readCondition(Value condition,
                                                    bool holds) {
  Operation *op = condition.getDefiningOp();
  if (isa_and_present<arith::XOrIOp>(op) && asNumber(op->getOperand(1)) == -1)
    return readCondition(op->getOperand(0), !holds);
  StringRef predicate;
  if (auto integers = dyn_cast_if_present<arith::CmpIOp>(op))
    predicate = stringifyCmpIPredicate(integers.getPredicate());
  else if (auto floats = dyn_cast_if_present<arith::CmpFOp>(op))
    predicate = stringifyCmpFPredicate(floats.getPredicate());
  StringRef order = predicate.take_back(2);
  if (!llvm::is_contained({"lt", "le", "gt", "ge"}, order))
    return std::nullopt;

  std::optional<LinearForm> lhs = read(op->getOperand(0));
  std::optional<LinearForm> rhs = read(op->getOperand(1));
  if (!lhs || !rhs)
    return std::nullopt;
  auto isNegative = [](const auto &term) { return term.second < 0; };
  if (isa<arith::CmpIOp>(op) && predicate.starts_with("u") &&
      (llvm::any_of(*lhs, isNegative) || llvm::any_of(*rhs, isNegative)))
    return std::nullopt;
  if (order.starts_with("l") == holds)
    std::swap(lhs, rhs);
  LinearForm form = combine(*lhs, *rhs, -1);
  for (auto [value, number] : form)
    if (number != std::trunc(number) || std::abs(number) > kMaxSize)
      return std::nullopt;
  bool isStrict = order.ends_with("t") == holds;
  return isStrict ? combine(form, termOf({}), -1) : form;
}

//===----------------------------------------------------------------------===//
// The decay
//===----------------------------------------------------------------------===//

static llvm::Error refuse(const Twine &why) {
  return llvm::createStringError(why);
}

/// The op that makes `value` as a power, whose last operand is the exponent.
static Operation *findPower(Value value) {
  Operation *op = value.getDefiningOp();
  return isa_and_present<math::ExpOp, math::Exp2Op, math::PowFOp,
                         math::FPowIOp>(op)
             ? op
             : nullptr;
}

class DecayFinder {
public:
  explicit DecayFinder(AttentionOp op)
      : op(op), b(op.getLoc(), op.getScore().front().getTerminator()),
        query(op.getScore().getArgument(op.getRank() - 1)),
        key(op.getScore().getArgument(op.getRank())),
        forms(op.getScore(), op.getRank(), query, key) {}

  llvm::Expected<CausalDecay> run();

private:
  std::optional<LinearForm> readMask();
  bool usesPositions(Value value) {
    return forms.values.usesKey(value) || forms.values.uses(value, query);
  }
  std::optional<Expr> slopeOf(Value exponent);
  bool vanishesOnDiagonal(Value exponent);
  bool isAge(Value value) {
    std::optional<LinearForm> form = forms.read(value);
    return form && combine(*form, *forms.age, -1).empty();
  }
  Value findBase(Operation *power);
  llvm::Error addPower(const Factor &factor);

  AttentionOp op;
  Builder b;
  Value query, key;
  FormReader forms;
  CausalDecay decay;
  unsigned steps = 0;
};

/// The age of a key, if the mask hides just the keys whose age is negative.
std::optional<LinearForm> DecayFinder::readMask() {
  if (op.getMask().empty())
    return std::nullopt;
  FormReader mask(op.getMask(), op.getRank(), query, key);
  std::optional<LinearForm> age;
  SetVector<Value> conditions;
  conditions.insert(yieldedBy(op.getMask()));
  for (size_t i = 0; i < conditions.size(); ++i) {
    if (auto both = conditions[i].getDefiningOp<arith::AndIOp>()) {
      conditions.insert_range(both.getOperands());
      continue;
    }
    std::optional<LinearForm> form = mask.readCondition(conditions[i], true);
    if (!form || (age && !combine(*form, *age, -1).empty()))
      return std::nullopt;
    age = form;
  }
  if (age->lookup(query) != 1 || age->lookup(key) != -1)
    return std::nullopt;
  return age;
}

/// How much `exponent` grows from one key to the next, if that is the same for
/// all queries and keys.
std::optional<Expr> DecayFinder::slopeOf(Value exponent) {
  Type type =
      isa<FloatType>(exponent.getType()) ? exponent.getType() : b.getF32Type();
  if (!forms.values.usesKey(exponent))
    return constant(b, type, 0);
  if (std::optional<LinearForm> form = forms.read(exponent))
    return constant(b, type, form->lookup(key));
  Operation *producer = exponent.getDefiningOp();
  if (!isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp,
           arith::NegFOp, arith::ExtFOp, arith::TruncFOp>(producer) ||
      ++steps > kMaxSteps)
    return std::nullopt;

  // The same op on the slopes, except that a factor stays as it is.
  SmallVector<Value> operands(producer->getOperands());
  Value *factor = nullptr;
  if (isa<arith::MulFOp, arith::DivFOp>(producer)) {
    factor = &operands[isa<arith::DivFOp>(producer) ||
                       forms.values.usesKey(operands[0])];
    if (usesPositions(*factor))
      return std::nullopt;
  }
  for (Value &operand : operands) {
    if (&operand == factor)
      continue;
    std::optional<Expr> slope = slopeOf(operand);
    if (!slope)
      return std::nullopt;
    operand = *slope;
  }
  return Expr(b, clone(b, producer, type, operands)->getResult(0));
}

bool DecayFinder::vanishesOnDiagonal(Value exponent) {
  if (std::optional<LinearForm> form = forms.read(exponent))
    return combine(*form, *forms.age, form->lookup(key)).empty();
  Operation *producer = skipConversions(exponent).getDefiningOp();
  if (isa_and_present<arith::NegFOp, arith::DivFOp>(producer))
    return vanishesOnDiagonal(producer->getOperand(0));
  return isa_and_present<arith::MulFOp>(producer) && ++steps <= kMaxSteps &&
         llvm::any_of(producer->getOperands(), [&](Value operand) {
           return vanishesOnDiagonal(operand);
         });
}

/// The γ of γ^age, or of exp(age · log γ).
Value DecayFinder::findBase(Operation *power) {
  if (isa<math::PowFOp, math::FPowIOp>(power))
    return isAge(power->getOperand(1)) ? power->getOperand(0) : Value();
  auto product = power->getOperand(0).getDefiningOp<arith::MulFOp>();
  if (!product || !isa<math::ExpOp>(power))
    return {};
  for (unsigned i : {0, 1})
    if (auto log =
            skipConversions(product.getOperand(i)).getDefiningOp<math::LogOp>();
        log && isAge(product.getOperand(1 - i)))
      return log.getOperand();
  return {};
}

llvm::Error DecayFinder::addPower(const Factor &factor) {
  Operation *power = findPower(factor.value);
  if (!power)
    return refuse("a factor that depends on the key is no power");
  SmallVector<Value> operands(power->getOperands());
  Value exponent = operands.back();
  std::optional<Expr> slope = slopeOf(exponent);
  if (!slope || (operands.size() == 2 && usesPositions(operands.front())))
    return refuse("a power does not change by one factor from key to key");

  // One step in age is one step back in the key.
  Expr age = Expr(b, key).to(slope->type());
  Expr rate = factor.divides ? *slope : -*slope;
  operands.back() = (age * rate).to(exponent.getType());
  Expr value(b,
             clone(b, power, power->getResultTypes(), operands)->getResult(0));
  decay.factor = Expr(b, decay.factor) * value.toF32();
  decay.base =
      ++decay.powers == 1 && !factor.divides ? findBase(power) : Value();
  return llvm::Error::success();
}

llvm::Expected<CausalDecay> DecayFinder::run() {
  forms.age = readMask();
  if (!forms.age)
    return refuse("the mask is not just causal");
  decay.op = op;
  decay.offset =
      combine(combine(*forms.age, termOf(query), -1), termOf(key), 1);
  // The kernel walks every position up to the last query's.
  for (auto [size, number] : decay.offset)
    if (std::abs(number) > (size ? 1 : 1 << 16))
      return refuse("the causal mask's offset is too large");

  double number = 1;
  SmallVector<Factor> factors = factorize(yieldedBy(op.getScore()), number);
  decay.diagonal = number;
  decay.factor = f32Constant(b, 1);
  auto ofScore = llvm::filter_to_vector(factors, [&](const Factor &factor) {
    return forms.values.usesScore(factor.value);
  });
  if (ofScore.size() != 1 || ofScore[0].divides ||
      !isa<BlockArgument>(ofScore[0].value))
    return refuse("the scores are not linear in Q Kᵀ");
  for (const Factor &factor : factors) {
    if (forms.values.usesScore(factor.value))
      continue;
    Operation *power = findPower(factor.value);
    if (!power || !vanishesOnDiagonal(power->getOperands().back()))
      decay.diagonal = std::nullopt;
    if (forms.values.usesKey(factor.value))
      if (llvm::Error error = addPower(factor))
        return error;
  }
  // Any number to the power of 0 is 1, even if its logarithm is −inf.
  Expr isNow = equal(Expr(b, key), 0);
  if (decay.powers > 0)
    decay.factor = select(isNow, 1, Expr(b, decay.factor));
  return decay;
}

llvm::Expected<CausalDecay> CausalDecay::find(AttentionOp op) {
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
  Expr sum = indexConstant(b, static_cast<int64_t>(offset.lookup(Value())));
  for (auto [size, number] : offset)
    if (size)
      sum = number > 0 ? sum + Expr(b, size) : sum - Expr(b, size);
  return sum;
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
