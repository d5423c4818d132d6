// Checks the rule of each integer op on every range of narrow operands.
//
// The IR that a rule writes is interpreted here. It must never trap, it must
// bound the op at every point of the ranges, and narrower ranges must never
// give a wider or a less known result.

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include "lib/Analysis/RangeRules.h"

#include <fmt/format.h>

using namespace mlir;
using namespace attn;

namespace {

constexpr unsigned kBits = 4;

/// A signed number, or 0 or 1 for an i1. Nothing if an op is undefined.
using Number = std::optional<int64_t>;
using Operands = std::array<int64_t, 3>;
using Meaning = std::function<Number(const Operands &)>;
using Ends = std::pair<int64_t, int64_t>;

unsigned bitsOf(Value value) { return value.getType().getIntOrFloatBitWidth(); }

int64_t wrapTo(unsigned bits, int64_t number) {
  return bits == 1 ? number & 1 : llvm::SignExtend64(number, bits);
}

Number divide(StringRef name, int64_t x, int64_t y, unsigned bits) {
  if (y == 0 || (x == llvm::minIntN(bits) && y == -1))
    return std::nullopt;
  double exact = static_cast<double>(x) / static_cast<double>(y);
  if (name.starts_with("floor") || name.starts_with("ceil"))
    return name.starts_with("ceil") ? std::ceil(exact) : std::floor(exact);
  return name.starts_with("rem") ? x % y : x / y;
}

Meaning meaningOfComparison(arith::CmpIOp op) {
  StringRef name = stringifyEnum(op.getPredicate());
  int64_t mask =
      name.starts_with("u") ? llvm::maxUIntN(bitsOf(op.getLhs())) : -1;
  name = name.take_back(2);
  bool below = llvm::is_contained({"lt", "le", "ne"}, name);
  bool same = llvm::is_contained({"eq", "le", "ge"}, name);
  bool above = llvm::is_contained({"gt", "ge", "ne"}, name);
  return [=](const Operands &x) {
    if (x[0] == x[1])
      return same;
    return (x[0] & mask) < (x[1] & mask) ? below : above;
  };
}

/// What `op` gives, before that wraps around in the result's type.
Meaning meaningOf(Operation *op, unsigned result = 0) {
  if (auto number = dyn_cast<arith::ConstantOp>(op))
    return [value = cast<IntegerAttr>(number.getValue()).getValue()](auto) {
      return value.getSExtValue();
    };
  if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    return meaningOfComparison(comparison);
  StringRef name = op->getName().stripDialect();
  unsigned bits = bitsOf(op->getOperand(0));
  int64_t mask = name.ends_with("ui") ? llvm::maxUIntN(bits) : -1;
  auto of = [&](auto function) -> Meaning {
    return
        [=](const Operands &x) { return function(x[0] & mask, x[1] & mask); };
  };
  if (name.contains("div") || name.starts_with("rem"))
    return of([=](int64_t x, int64_t y) { return divide(name, x, y, bits); });
  if (name.starts_with("sh"))
    return of([=, left = name == "shli"](int64_t x, int64_t y) -> Number {
      if (y < 0 || y >= bits)
        return std::nullopt;
      return left ? x << y : x >> y;
    });
  if (name == "extsi" && bits == 1)
    return of([](int64_t x, int64_t) { return -x; });
  if (name.starts_with("ext") || name == "trunci")
    return of([](int64_t x, int64_t) { return x; });
  if (name.starts_with("mul"))
    return of([=](int64_t x, int64_t y) { return x * y >> result * bits; });
  if (name.starts_with("min"))
    return of(std::ranges::min);
  if (name.starts_with("max"))
    return of(std::ranges::max);
  std::map<StringRef, Meaning> others = {
      {"addi", of(std::plus())},
      {"subi", of(std::minus())},
      {"andi", of(std::bit_and())},
      {"ori", of(std::bit_or())},
      {"xori", of(std::bit_xor())},
      {"absi", of([](int64_t x, int64_t) { return std::abs(x); })},
      {"select", [](const Operands &x) { return x[x[0] ? 1 : 2]; }}};
  return others.at(name);
}

/// The rule for one op, as a function of its operands' ends.
class Rule {
public:
  explicit Rule(Operation *op) {
    Block block;
    attn::Builder b(op->getLoc(), op->getContext());
    b.setInsertionPointToStart(&block);
    SmallVector<attn::Range> operands;
    for (Type type : op->getOperandTypes())
      operands.push_back({{b, block.addArgument(type, b.getLoc())},
                          {b, block.addArgument(type, b.getLoc())}});
    Estimate found = estimate(b, op, operands);
    attn::Range bounds = found.orEverything();

    DenseMap<Value, size_t> slots;
    for (Value argument : block.getArguments())
      slots.insert({argument, slots.size()});
    for (Operation &inner : block)
      for (OpResult result : inner.getResults()) {
        Step &step = steps.emplace_back(
            Step{meaningOf(&inner, result.getResultNumber()), bitsOf(result)});
        for (OpOperand &operand : inner.getOpOperands())
          step.operands[operand.getOperandNumber()] = slots[operand.get()];
        slots.insert({result, slots.size()});
      }
    outputs = {slots[bounds.low], slots[bounds.high], slots[found.isKnown]};
  }

  struct Result {
    Ends ends;
    bool isKnown;
  };

  std::optional<Result> run(ArrayRef<Ends> box) const {
    SmallVector<int64_t, 256> slots;
    for (auto [low, high] : box)
      slots.append({low, high});
    for (const auto &[meaning, bits, at] : steps) {
      Number number = meaning({slots[at[0]], slots[at[1]], slots[at[2]]});
      if (!number)
        return std::nullopt;
      slots.push_back(wrapTo(bits, *number));
    }
    return Result{{slots[outputs[0]], slots[outputs[1]]},
                  slots[outputs[2]] != 0};
  }

private:
  struct Step {
    Meaning meaning;
    unsigned bits;
    std::array<size_t, 3> operands = {};
  };

  std::vector<Step> steps;
  std::array<size_t, 3> outputs;
};

/// Visits every box. One that holds the boxes one smaller holds all their
/// points, so only a single point needs the op itself.
class Search {
public:
  explicit Search(Operation *op) : op(op), rule(op), meaning(meaningOf(op)) {}

  bool run() {
    if (box.size() == op->getNumOperands())
      return check();
    unsigned bits = bitsOf(op->getOperand(box.size()));
    int64_t lowest = bits == 1 ? 0 : llvm::minIntN(bits);
    for (int64_t width = 0; width < 1 << bits; ++width)
      for (int64_t low = lowest; low + width < lowest + (1 << bits); ++low) {
        box.emplace_back(low, low + width);
        if (!run())
          return false;
        box.pop_back();
      }
    return true;
  }

  /// How many boxes had a result narrower than the type.
  size_t narrowed = 0;

private:
  bool fail(StringRef why) {
    llvm::errs() << *op << "\n  " << why << " on";
    for (auto [low, high] : box)
      llvm::errs() << fmt::format(" [{}, {}]", low, high);
    llvm::errs() << "\n";
    return false;
  }

  static uint64_t keyOf(ArrayRef<Ends> box) {
    uint64_t key = 0;
    for (auto [low, high] : box)
      key = key << 16 | (low & 255) << 8 | (high & 255);
    return key;
  }

  bool checkPoint(Rule::Result result) {
    Operands point = {};
    for (auto [i, ends] : llvm::enumerate(box))
      point[i] = ends.first;
    Number exact = meaning(point);
    if (!exact)
      return true;
    int64_t value = wrapTo(bitsOf(op->getResult(0)), *exact);
    if (value < result.ends.first || value > result.ends.second)
      return fail("misses a value");
    // The interval solver inverts these.
    if (isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::TruncIOp,
            math::AbsIOp>(op) &&
        result.isKnown && value != *exact)
      return fail("is known though it wraps");
    return true;
  }

  bool check() {
    std::optional<Rule::Result> result = rule.run(box);
    if (!result)
      return fail("traps");
    results[keyOf(box)] = *result;
    auto [low, high] = result->ends;
    narrowed += high - low + 1 < 1 << bitsOf(op->getResult(0));
    bool isPoint = true;
    for (auto [i, ends] : llvm::enumerate(box)) {
      if (ends.first == ends.second)
        continue;
      isPoint = false;
      SmallVector<Ends> inner(box);
      for (Ends part : {Ends(ends.first + 1, ends.second),
                        Ends(ends.first, ends.second - 1)}) {
        inner[i] = part;
        Rule::Result own = results.at(keyOf(inner));
        if (own.ends.first < low || own.ends.second > high ||
            (result->isKnown && !own.isKnown))
          return fail("says more than on a part");
      }
    }
    return !isPoint || checkPoint(*result);
  }

  Operation *op;
  Rule rule;
  Meaning meaning;
  SmallVector<Ends> box;
  DenseMap<uint64_t, Rule::Result> results;
};

template <typename... Ops>
void createEach(attn::Builder &b, Value operand) {
  (Ops::create(b, operand, operand), ...);
}

} // namespace

int main() {
  using namespace arith;
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<ArithDialect, math::MathDialect>();
  Block ops;
  attn::Builder b(UnknownLoc::get(&context), &context);
  b.setInsertionPointToStart(&ops);
  Value x = ops.addArgument(b.getIntegerType(kBits), b.getLoc());
  Value truth = ops.addArgument(b.getI1Type(), b.getLoc());
  createEach<AddIOp, SubIOp, MulIOp, DivSIOp, DivUIOp, FloorDivSIOp,
             CeilDivSIOp, CeilDivUIOp, RemSIOp, RemUIOp, ShLIOp, ShRSIOp,
             ShRUIOp, AndIOp, OrIOp, XOrIOp, MinSIOp, MaxSIOp, MinUIOp,
             MaxUIOp>(b, x);
  createEach<AndIOp, OrIOp, XOrIOp>(b, truth);
  for (uint64_t i = 0; i <= getMaxEnumValForCmpIPredicate(); ++i)
    CmpIOp::create(b, *symbolizeCmpIPredicate(i), x, x);
  math::AbsIOp::create(b, x);
  SelectOp::create(b, truth, x, x);
  TruncIOp::create(b, b.getIntegerType(kBits - 1), x);
  ExtSIOp::create(b, b.getIntegerType(kBits + 2), x);
  for (Value narrow : {x, truth})
    ExtUIOp::create(b, b.getIntegerType(kBits + 2), narrow);

  bool passes = true;
  for (Operation &op : ops) {
    Search search(&op);
    if (!search.run()) {
      passes = false;
    } else if (search.narrowed == 0) {
      llvm::errs() << op << "\n  has no rule\n";
      passes = false;
    }
  }
  return passes ? 0 : 1;
}
