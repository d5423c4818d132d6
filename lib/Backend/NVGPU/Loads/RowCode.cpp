#include "lib/Backend/NVGPU/Loads/RowCode.h"

#include "dialect/NumberFormat.h"
#include "dialect/Tensors.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Emit/Regions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn::nvgpu {

static constexpr int wordBytes = 4;

RowCode::RowCode(const LoadPlan &plan, ArrayRef<Expr> point)
    : plan(plan), b(point.front().builder()) {
  Exprs own;
  for (auto [index, argument] : llvm::zip(point, plan.region->getArguments()))
    own.push_back(index.to(argument.getType()));
  own.append(wrap(b, OperandRange(plan.op.getCapturesMutable())));
  for (auto [argument, value] :
       llvm::zip_equal(plan.region->getArguments(), own))
    arguments[argument] = value;
  Extent length(plan.op->getOperand(plan.operand), plan.cut.axis);
  if (ShapedType::isDynamic(length.staticSize()) ||
      length.staticSize() % plan.cut.columns != 0)
    width = sizeOf(b, length).toI32() - point[plan.cut.axis].toI32();
}

void RowCode::takeStaged(Expr staging, Expr row, ArrayRef<Expr> kept) {
  isStaged = true;
  held.assign(kept.begin(), kept.end());
  for (const StagedBox &box : plan.boxes)
    boxStarts.push_back(sharedPointer(staging + row * box.pitch + box.offset));
}

Expr RowCode::elementAt(int column) {
  if (column >= plan.cut.columns)
    return f32Constant(b, 0);
  Expr element = valueAt(plan.region->front().back().getOperand(0), column);
  return width ? select(*width > column, element, 0) : element;
}

Expr RowCode::valueAt(Value value, int column) {
  value = plan.skipSelects(value, column);
  if (plan.isUniform(value))
    column = 0;
  if (auto known = values.find({value, column}); known != values.end())
    return known->second;
  Expr result = compute(value, column);
  return values[{value, column}] = result;
}

Expr RowCode::compute(Value value, int column) {
  if (Attribute number = plan.constantAt(value, column)) {
    if (!numbers.contains(number))
      numbers[number] = {b,
                         arith::ConstantOp::create(b, cast<TypedAttr>(number))};
    return numbers[number];
  }
  if (arguments.contains(value))
    return plan.isUniform(value) ? arguments[value] : arguments[value] + column;
  Operation *op = value.getDefiningOp();
  if (auto own = dyn_cast<ReadOp>(op))
    return read(own, column);
  if (std::optional<Expr> converted = convertBits(*op, column))
    return *converted;

  SmallVector<Value, 3> operands;
  SmallVector<const void *, 4> key = {value.getAsOpaquePointer()};
  for (Value operand : op->getOperands()) {
    operands.push_back(valueAt(operand, column));
    key.push_back(operands.back().getAsOpaquePointer());
  }
  auto [entry, isNew] = emitted.try_emplace(key);
  if (isNew) {
    Operation *copy = b.clone(*op);
    copy->setOperands(operands);
    entry->second = {b,
                     copy->getResult(cast<OpResult>(value).getResultNumber())};
  }
  return entry->second;
}

/// The arm that is not taken may read a table without elements.
Expr RowCode::mayNeed(ArrayRef<Guard> guards, Value table) {
  Expr isNeeded = constant(b, b.getI1Type(), 1);
  for (Guard guard : guards) {
    if (plan.isUniform(guard.condition)) {
      Expr condition = valueAt(guard.condition, 0);
      isNeeded = isNeeded & (guard.isTrue ? condition : !condition);
    } else if (!plan.constants.contains(guard.condition)) {
      for (Expr size : Strided(b, valueAt(table, 0)).sizes)
        isNeeded = isNeeded & (size > 0);
    }
  }
  return isNeeded;
}

Expr RowCode::read(ReadOp read, int column) {
  if (auto source = plan.sources.find(read);
      isStaged && source != plan.sources.end()) {
    int element = source->second.elements[column];
    if (!source->second.box)
      return held[element];
    std::pair key(*source->second.box, element);
    if (!elements.contains(key))
      elements[key] = fieldAt(read, column)->toElement(read.getType());
    return elements[key];
  }
  Exprs indices;
  for (Value index : read.getIndices())
    indices.push_back(valueAt(index, column));
  Expr table = valueAt(read.getTable(), column);
  Expr element = constant(b, read.getType(), 0);
  ifThen(mayNeed(plan.guards.at(read), read.getTable()), element,
         [&] { element = readTable(read, table, indices); });
  return element;
}

/// Loads the chunk around it.
Expr RowCode::loadWord(size_t box, int word) {
  if (!words.contains({box, word})) {
    constexpr int count = chunkBytes / wordBytes;
    int first = word / count * count;
    for (auto [i, value] :
         llvm::enumerate(load(advance(boxStarts[box], first * wordBytes),
                              b.getI32Type(), count)))
      words[{box, first + i}] = value;
  }
  return words[{box, word}];
}

std::optional<BitField> RowCode::fieldAt(Value value, int column) {
  value = plan.skipSelects(value, column);
  if (plan.isUniform(value))
    column = 0;
  Operation *op = value.getDefiningOp();
  if (!op || op->getNumOperands() == 0 || plan.constantAt(value, column))
    return std::nullopt;
  if (auto source = plan.sources.find(op);
      isStaged && source != plan.sources.end() && source->second.box) {
    size_t box = *source->second.box;
    int bytes = plan.boxes[box].elementBytes;
    int byte = source->second.elements[column] * bytes;
    return BitField{loadWord(box, byte / wordBytes), byte % wordBytes * 8,
                    bytes * 8};
  }
  if (isa<ReadOp>(op)) {
    if (!value.getType().isInteger(8))
      return std::nullopt;
    return BitField{valueAt(value, column).toI32(), 0, 8};
  }
  std::optional<BitField> operand = fieldAt(op->getOperand(0), column);
  if (!operand)
    return std::nullopt;
  if (isa<arith::BitcastOp>(op)) {
    bool isWhole =
        operand->addend == 0 &&
        std::cmp_equal(operand->bits, value.getType().getIntOrFloatBitWidth());
    return isWhole ? operand : std::nullopt;
  }
  std::optional<int64_t> number;
  if (auto known = dyn_cast_or_null<IntegerAttr>(
          plan.constantAt(op->getOperands().back(), column)))
    number = known.getValue().getSExtValue();
  return operand->apply(*op, number);
}

std::optional<BiasedNumber> RowCode::integerAt(Value integer, int column,
                                               bool isSigned) {
  int width = static_cast<int>(integer.getType().getIntOrFloatBitWidth());
  std::optional<BitField> field = fieldAt(integer, column);
  if (field)
    field = field->as(width, isSigned);
  if (field)
    return field->toFloats();
  // A number less its zero point, which joins the bias.
  auto difference = integer.getDefiningOp<arith::SubIOp>();
  if (!difference || !isSigned || width != 32)
    return std::nullopt;
  field = fieldAt(difference.getLhs(), column);
  std::optional<BiasedNumber> lhs = field ? field->toFloats() : std::nullopt;
  std::optional<BitField> zero = fieldAt(difference.getRhs(), column);
  std::optional<BiasedNumber> rhs = zero ? zero->toFloats() : std::nullopt;
  if (!lhs || !rhs)
    return std::nullopt;
  return {{lhs->sum, lhs->bias + rhs->get(), field->bits < 8}};
}

std::optional<BiasedNumber> RowCode::numberAt(Value converted, int column) {
  Operation *op = converted.getDefiningOp();
  if (!isa_and_present<arith::SIToFPOp, arith::UIToFPOp>(op) ||
      !converted.getType().isF32())
    return std::nullopt;
  return integerAt(op->getOperand(0), column, isa<arith::SIToFPOp>(op));
}

static bool isWidenedHalf(Value value) {
  auto widening = value.getDefiningOp<arith::ExtFOp>();
  return widening && widening.getIn().getType().getIntOrFloatBitWidth() <= 16;
}

std::optional<Expr> RowCode::convertBits(Operation &op, int column) {
  Type type = op.getResult(0).getType();
  if (std::optional<BiasedNumber> number = numberAt(op.getResult(0), column))
    return number->get();
  for (int side : {0, 1})
    if (isa<arith::MulFOp>(op) && isWidenedHalf(op.getOperand(side)))
      if (std::optional<BiasedNumber> number =
              numberAt(op.getOperand(1 - side), column))
        return number->times(valueAt(op.getOperand(side), column));
  if (!isa<arith::ExtFOp>(op))
    return std::nullopt;
  Type stored = op.getOperand(0).getType();
  std::optional<BitField> field;
  if (isFloat8(stored) && type.isF32())
    field = fieldAt(op.getOperand(0), column);
  if (!field || field->shift % 8 != 0)
    return std::nullopt;
  return field->widenFloat8(stored).to(type);
}

} // namespace attn::nvgpu
