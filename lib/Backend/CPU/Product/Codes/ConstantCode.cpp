#include "lib/Backend/CPU/Product/Codes/ConstantCode.h"

#include "dialect/AttnDialect.h"
#include "lib/Emit/WeightStore.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {
namespace {

using Step = ConstantCode::Step;
using Operands = const int64_t *const *;

int64_t bitsOf(Type type) {
  return type.isIndex() ? 64 : type.getIntOrFloatBitWidth();
}

float asFloat(int64_t bits) { return std::bit_cast<float>(uint32_t(bits)); }
int64_t asBits(float number) { return std::bit_cast<int32_t>(number); }

/// `Function` takes the first and the last operand, with their signs extended
/// if `Number` has one.
template <typename Number, typename Function>
Step::Run elementwise(Function) {
  return [](const Step &step, int64_t *results, Operands x, size_t count) {
    int64_t mask = std::is_signed_v<Number>
                       ? -1
                       : int64_t(~0ULL >> (64 - step.operandBits));
    uint64_t sign = 1ULL << (step.bits - 1), own = sign * 2 - 1;
    const int64_t *lhs = x[0], *rhs = x[step.operands.size() - 1];
    for (size_t i = 0; i < count; ++i) {
      uint64_t result =
          Function()(Number(lhs[i] & mask), Number(rhs[i] & mask));
      results[i] = int64_t(((result & own) ^ sign) - sign);
    }
  };
}

void fill(const Step &step, int64_t *results, Operands, size_t count) {
  std::fill_n(results, count, step.number);
}

void choose(const Step &, int64_t *results, Operands x, size_t count) {
  for (size_t i = 0; i < count; ++i)
    results[i] = x[0][i] ? x[1][i] : x[2][i];
}

void compare(const Step &step, int64_t *results, Operands x, size_t count) {
  for (size_t i = 0; i < count; ++i)
    results[i] = -int64_t(
        arith::applyCmpPredicate(arith::CmpIPredicate(step.number),
                                 APInt(64, x[0][i]), APInt(64, x[1][i])));
}

/// As in a kernel, indices are clamped.
template <typename Element>
void read(const Step &step, int64_t *results, Operands x, size_t count) {
  std::fill_n(results, count, 0);
  for (auto [dimension, size] : llvm::enumerate(step.shape)) {
    const int64_t *indices = x[dimension], last = size - 1;
    for (size_t i = 0; i < count; ++i)
      results[i] =
          results[i] * (last + 1) + std::clamp<int64_t>(indices[i], 0, last);
  }
  for (size_t i = 0; i < count; ++i) {
    Element element;
    std::memcpy(&element, step.table.data() + results[i] * sizeof(Element),
                sizeof(Element));
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): signs are extended.
    results[i] = element;
  }
}

template <const llvm::fltSemantics &(*Semantics)()>
Step::Run widen() {
  return elementwise<uint64_t>([](uint64_t x, uint64_t) {
    return asBits(APFloat(Semantics(), APInt(16, x)).convertToFloat());
  });
}

Step::Run findRun(Operation *op) {
  using S = int64_t;
  using U = uint64_t;
  Type result = op->getResult(0).getType();
  if (isa<arith::ExtFOp, arith::MulFOp, arith::SIToFPOp, arith::UIToFPOp>(op) &&
      !result.isF32())
    return nullptr;
  using namespace arith;
  return llvm::TypeSwitch<Operation *, Step::Run>(op)
      .Case([](AddIOp) { return elementwise<U>(std::plus()); })
      .Case([](SubIOp) { return elementwise<U>(std::minus()); })
      .Case([](MulIOp) { return elementwise<U>(std::multiplies()); })
      .Case([](AndIOp) { return elementwise<U>(std::bit_and()); })
      .Case([](OrIOp) { return elementwise<U>(std::bit_or()); })
      .Case([](XOrIOp) { return elementwise<U>(std::bit_xor()); })
      .Case([](ShLIOp) {
        return elementwise<U>([](U x, U y) { return x << y % 64; });
      })
      .Case([](ShRUIOp) {
        return elementwise<U>([](U x, U y) { return x >> y % 64; });
      })
      .Case([](ShRSIOp) {
        return elementwise<S>([](S x, S y) { return x >> (y & 63); });
      })
      .Case([](DivUIOp) {
        return elementwise<U>([](U x, U y) { return y ? x / y : 0; });
      })
      .Case([](RemUIOp) {
        return elementwise<U>([](U x, U y) { return y ? x % y : 0; });
      })
      .Case([](DivSIOp) {
        return elementwise<S>(
            [](S x, S y) { return y == -1 ? -U(x) : U(y ? x / y : 0); });
      })
      .Case([](RemSIOp) {
        return elementwise<S>(
            [](S x, S y) { return y != 0 && y != -1 ? x % y : 0; });
      })
      .Case([](MinSIOp) { return elementwise<S>(std::ranges::min); })
      .Case([](MaxSIOp) { return elementwise<S>(std::ranges::max); })
      .Case<ExtSIOp, TruncIOp, IndexCastOp, BitcastOp>(
          [](auto) { return elementwise<S>([](S x, S) { return x; }); })
      .Case<ExtUIOp, IndexCastUIOp>(
          [](auto) { return elementwise<U>([](U x, U) { return x; }); })
      .Case([](SIToFPOp) {
        return elementwise<S>([](S x, S) { return asBits(float(x)); });
      })
      .Case([](UIToFPOp) {
        return elementwise<U>([](U x, U) { return asBits(float(x)); });
      })
      .Case([](MulFOp) {
        return elementwise<S>(
            [](S x, S y) { return asBits(asFloat(x) * asFloat(y)); });
      })
      .Case([](ExtFOp extend) {
        Type from = extend.getIn().getType();
        return from.isF16()    ? widen<APFloat::IEEEhalf>()
               : from.isBF16() ? widen<APFloat::BFloat>()
                               : nullptr;
      })
      .Case([](SelectOp) { return choose; })
      .Case([](CmpIOp) { return compare; })
      .Default([](Operation *) { return nullptr; });
}

Step makeConstant(Attribute value) {
  Step step;
  APInt bits;
  if (auto integer = dyn_cast<IntegerAttr>(value))
    bits = integer.getValue();
  else if (auto real = dyn_cast<FloatAttr>(value))
    bits = real.getValue().bitcastToAPInt();
  else
    return step;
  step.run = fill;
  step.number = bits.getSExtValue();
  return step;
}

/// Its `run` is null if the table is no constant.
Step makeRead(Value tensor) {
  Attribute elements = findElements(tensor);
  if (auto splat = dyn_cast_if_present<SplatElementsAttr>(elements))
    return makeConstant(splat.getSplatValue<Attribute>());
  Step step;
  if (elements)
    step.table = getStoredBytes(elements);
  if (step.table.empty())
    return step;
  auto type = cast<ShapedType>(tensor.getType());
  step.shape = llvm::to_vector(type.getShape());
  step.run = std::array{
      read<int8_t>, read<int16_t>, read<int32_t>,
      read<int64_t>}[llvm::Log2_32(type.getElementTypeBitWidth() / 8)];
  return step;
}

} // namespace

Attribute findElements(Value tensor) {
  auto type = dyn_cast<RankedTensorType>(tensor.getType());
  if (!type || !type.hasStaticShape())
    return {};
  Operation *op = tensor.getDefiningOp();
  if (isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(op))
    return findElements(op->getOperand(0));
  Attribute elements;
  return matchPattern(tensor, m_Constant(&elements)) ? elements : Attribute();
}

std::optional<ConstantCode> ConstantCode::of(Value wanted, Value column,
                                             Value depth,
                                             const IRMapping &captures) {
  ConstantCode code;
  code.steps = {{.usesColumn = true}, {.usesDepth = true}};
  DenseMap<Value, size_t> known = {{column, 0}, {depth, 1}};
  std::function<bool(Value)> add = [&](Value value) {
    if (known.contains(value))
      return true;
    if (!value.getType().isIntOrIndexOrFloat() || bitsOf(value.getType()) > 64)
      return false;
    Operation *op = value.getDefiningOp();
    Step step;
    ValueRange operands;
    if (Attribute number;
        matchPattern(captures.lookupOrDefault(value), m_Constant(&number))) {
      step = makeConstant(number);
    } else if (auto read = dyn_cast_if_present<ReadOp>(op)) {
      step = makeRead(captures.lookupOrDefault(read.getTable()));
      operands = ValueRange(read.getIndices()).take_front(step.shape.size());
    } else if (op) {
      step.run = findRun(op);
      operands = op->getOperands();
    }
    if (!step.run || !llvm::all_of(operands, add))
      return false;
    step.bits = bitsOf(value.getType());
    if (!operands.empty())
      step.operandBits = bitsOf(operands.front().getType());
    if (auto test = dyn_cast_if_present<arith::CmpIOp>(op))
      step.number = int64_t(test.getPredicate());
    for (Value operand : operands) {
      const Step &source =
          code.steps[step.operands.emplace_back(known[operand])];
      step.usesColumn |= source.usesColumn;
      step.usesDepth |= source.usesDepth;
    }
    known[value] = code.steps.size();
    code.steps.push_back(step);
    return true;
  };
  if (!add(wanted) || known[wanted] < 2)
    return std::nullopt;
  return code;
}

int64_t ConstantCode::findBlock(int64_t count) const {
  Evaluator shared(*this, llvm::to_vector(llvm::seq(count)));
  int64_t block = 0;
  auto findChanges = [&](size_t step) {
    const std::vector<int64_t> &values = shared.values[step];
    for (int64_t i = 1; i < count && !steps[step].usesColumn; ++i)
      if (values[i] != values[i - 1])
        block = std::gcd(block, i);
  };
  findChanges(steps.size() - 1);
  for (const Step &step : steps)
    if (step.usesColumn)
      llvm::for_each(step.operands, findChanges);
  return block;
}

SmallVector<ArrayRef<char>> ConstantCode::getTables() const {
  SmallVector<ArrayRef<char>> tables;
  for (const Step &step : steps)
    if (!step.table.empty())
      tables.push_back(step.table);
  return tables;
}

std::vector<int64_t> ConstantCode::getKey() const {
  std::vector<int64_t> key = {std::ssize(steps)};
  for (const Step &step : steps) {
    key.insert(key.end(), {reinterpret_cast<intptr_t>(step.run), step.bits,
                           step.operandBits, step.number,
                           reinterpret_cast<intptr_t>(step.table.data()),
                           std::ssize(step.operands)});
    llvm::append_range(key, step.operands);
    llvm::append_range(key, step.shape);
  }
  return key;
}

ConstantCode::Evaluator::Evaluator(const ConstantCode &code,
                                   ArrayRef<int64_t> depths)
    : steps(code.steps), values(steps.size(), depths.vec()) {
  for (size_t i = 2; i < steps.size(); ++i)
    if (!steps[i].usesColumn)
      run(i);
}

void ConstantCode::Evaluator::run(size_t step) {
  SmallVector<const int64_t *> operands;
  for (size_t operand : steps[step].operands)
    operands.push_back(values[operand].data());
  std::vector<int64_t> &results = values[step];
  steps[step].run(steps[step], results.data(), operands.data(),
                  steps[step].usesDepth ? results.size() : 1);
  if (!steps[step].usesDepth)
    llvm::fill(results, int64_t{results.front()});
}

ArrayRef<int64_t> ConstantCode::Evaluator::operator()(int64_t column) {
  llvm::fill(values.front(), column);
  for (size_t i = 2; i < steps.size(); ++i)
    if (steps[i].usesColumn)
      run(i);
  return values.back();
}

} // namespace attn::cpu
