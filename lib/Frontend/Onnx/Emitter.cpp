#include "lib/Frontend/Onnx/Emitter.h"

#include "dialect/Marks.h"
#include "lib/Frontend/Onnx/Refuse.h"
#include "lib/Frontend/Raise/Guards.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/RegionUtils.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace attn::import {

Loops loopRange(int64_t begin, int64_t end) {
  return llvm::to_vector(llvm::seq(begin, end));
}

Type widened(Type type) {
  return type.isF16() || type.isBF16() ? Float32Type::get(type.getContext())
                                       : type;
}

Tensor Tensor::holding(const Format &numbers) const {
  Tensor result = *this;
  result.isUnsigned = numbers.type == DataType::UInt8;
  result.isNonNegative |= numbers.lowest == 0;
  result.format = numbers.isOrdinary() ? nullptr : &numbers;
  return result;
}

const Format *Tensor::findPacking() const {
  return isUnsigned ? &Format::get(DataType::UInt8) : format;
}

Emitter::Emitter(Location loc, Block &body)
    : b(Builder::atBlockEnd(loc, &body)), prologue(b), symbols(prologue) {
  // This op only marks the prologue's end.
  prologue.setInsertionPoint(indexConstant(b, 0).value().getDefiningOp());
}

void Emitter::setLoc(Location loc) {
  b.setLoc(loc);
  prologue.setLoc(loc);
}

/// attn.softmax has zeros for them, which no test of the model's would find.
void Emitter::keepTestedNaNs() {
  for (SoftmaxOp op : softmaxes) {
    if (!isTestedForNaN(op))
      continue;
    Builder at(op.getLoc(), op);
    Value empty =
        attn::createEmpty(at, op.getType(), sizesOf(at, op.getInput()));
    op->replaceAllUsesWith(linalg::SoftmaxOp::create(
        at, op.getType(), op.getInput(), empty, op.getType().getRank() - 1));
  }
}

void Emitter::finish(ArrayRef<Tensor> results) {
  keepMasksFusable();
  dropIdleStretches();
  keepTestedNaNs();
  auto function = cast<func::FuncOp>(b.getBlock()->getParentOp());
  SmallVector<Value> values = llvm::map_to_vector(
      results, [&](const Tensor &result) { return refresh(result).value; });
  func::ReturnOp::create(b, values);
  function.setFunctionType(b.getFunctionType(b.getBlock()->getArgumentTypes(),
                                             ValueRange(values).getTypes()));
  symbols.unifyUses();
  IRRewriter rewriter(b.getContext());
  (void)runRegionDCE(rewriter, function->getRegions());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, function);
}

std::string Emitter::print(ArrayRef<Size> shape) {
  auto sizes = llvm::map_to_vector(
      shape, [&](const Size &size) { return symbols.print(size); });
  return "[" + llvm::join(sizes, ", ") + "]";
}

void Emitter::requireShape(const Tensor &tensor, ArrayRef<Size> shape,
                           const Twine &what) {
  if (tensor.shape.size() != shape.size())
    refuse("{} must have the shape {}, not {}", what.str(), print(shape),
           print(tensor.shape));
  for (auto [size, wanted] : llvm::zip_equal(tensor.shape, shape))
    symbols.requireEqual(size, wanted,
                         "a size of " + what + " and the one that is needed");
}

RankedTensorType Emitter::typeOf(ArrayRef<Size> shape, Type element) {
  if (std::cmp_greater(shape.size(), kMaxRank))
    refuse("a tensor has {} dimensions; the limit is {}", shape.size(),
           kMaxRank);
  SmallVector<int64_t> sizes;
  uint64_t count = 1;
  for (const Size &size : shape) {
    std::optional<int64_t> number = symbols.resolve(size).asConstant();
    if (number && (*number < 0 || *number > kMaxSize))
      refuse("{} is not a size from 0 to {}", *number, kMaxSize);
    sizes.push_back(number.value_or(ShapedType::kDynamic));
    count = llvm::SaturatingMultiply<uint64_t>(count, number.value_or(1));
  }
  if (!llvm::isUInt<48>(count))
    refuse("a tensor of shape {} is too large", print(shape));
  return RankedTensorType::get(sizes, element);
}

Tensor Emitter::withShape(Value value, ArrayRef<Size> shape) {
  Type type = typeOf(shape, getElementTypeOrSelf(value));
  return {.value = b.createOrFold<tensor::CastOp>(type, value),
          .shape = llvm::map_to_vector<4>(
              shape, [&](const Size &size) { return symbols.resolve(size); })};
}

Tensor Emitter::refresh(Tensor tensor) {
  for (Size &size : tensor.shape)
    size = symbols.resolve(size);
  Type type = typeOf(tensor.shape, tensor.element());
  if (type == tensor.value.getType())
    return tensor;
  Value cast = tensor::CastOp::create(b, type, tensor.value);
  if (const Packed *found = findPacked(tensor)) {
    Packed source = *found;
    source.words = refresh(source.words);
    packed.try_emplace(cast, source);
  }
  tensor.value = cast;
  return tensor;
}

Value Emitter::createEmpty(ArrayRef<Size> shape, Type element) {
  RankedTensorType type = typeOf(shape, element);
  SmallVector<Value> sizes;
  for (auto [declared, size] : llvm::zip_equal(type.getShape(), shape))
    if (ShapedType::isDynamic(declared))
      sizes.push_back(symbols.valueOf(size));
  return tensor::EmptyOp::create(b, type, sizes);
}

static bool isSmall(RankedTensorType type) {
  return type.hasStaticShape() && type.getNumElements() <= kMaxKnownElements;
}

Tensor Emitter::constant(ElementsAttr elements) {
  auto type = cast<RankedTensorType>(elements.getType());
  Shape shape(type.getShape().begin(), type.getShape().end());
  if (!isSmall(type))
    return withShape(arith::ConstantOp::create(b, elements), shape);
  SmallVector<Value> scalars;
  for (Attribute number : elements.getValues<Attribute>())
    scalars.push_back(
        arith::ConstantOp::create(prologue, cast<TypedAttr>(number)));
  return fromScalars(type.getElementType(), shape, scalars);
}

Tensor Emitter::fromSizes(ArrayRef<Size> sizes) {
  return fromScalars(b.getI64Type(), Size(std::ssize(sizes)),
                     llvm::map_to_vector(sizes, [&](const Size &size) {
                       return symbols.valueOf(size).toI64().value();
                     }));
}

/// The row-major position of `point`, with each index clamped.
static Expr positionOf(Builder &b, ArrayRef<int64_t> shape, Point point) {
  Expr position = indexConstant(b, 0);
  for (auto [size, index] : llvm::zip_equal(shape, point)) {
    Expr clamped = clamp(index, 0, size - 1);
    position = position * size + clamped;
  }
  return position;
}

static Expr pick(ArrayRef<Value> scalars, Expr position) {
  Builder &b = position.builder();
  if (std::optional<int64_t> known = position.asConstant())
    return {b, scalars[*known]};
  Expr result(b, scalars.front());
  for (auto [i, scalar] : llvm::drop_begin(llvm::enumerate(scalars)))
    result = select(equal(position, i), Expr(b, scalar), result);
  return result;
}

Tensor Emitter::fromScalars(Type element, ArrayRef<Size> shape,
                            ArrayRef<Value> scalars) {
  RankedTensorType type = typeOf(shape, element);
  SmallVector<Value, 4> known(scalars);
  SmallVector<Attribute> numbers;
  bool isNonNegative = element.isInteger();
  for (Value &scalar : known) {
    if (element.isInteger()) {
      Size size = symbols.sizeOf(scalar);
      if (std::optional<int64_t> number = size.asConstant())
        scalar = attn::constant(prologue, element, *number);
      isNonNegative &= symbols.isNonNegative(size);
    }
    if (Attribute number; matchPattern(scalar, m_Constant(&number)))
      numbers.push_back(number);
  }
  // Not `tensor.from_elements`: host code cannot write a GPU's memory.
  auto choose = [&](Elements) {
    Exprs point;
    for (int64_t loop : llvm::seq(type.getRank()))
      point.push_back(loopIndex(b, loop));
    return pick(known, positionOf(b, type.getShape(), point));
  };
  Value value =
      numbers.size() == known.size()
          ? arith::ConstantOp::create(b, DenseElementsAttr::get(type, numbers))
          : mapTensors(b, {}, whole(createEmpty(shape, element)), choose);
  Tensor tensor = withShape(value, shape);
  tensor.known = known;
  tensor.isNonNegative = isNonNegative;
  return tensor;
}

Expr Emitter::index(const Size &size) {
  return {scalars(), symbols.valueOf(size)};
}

/// Converts a size inside the body, where later passes can see what it is.
Expr Emitter::inlined(Value scalar) {
  Type type = scalar.getType();
  if (type.isInteger(64) || type.isInteger(32))
    return index(symbols.sizeOf(scalar)).to(type);
  return {b, scalar};
}

const Emitter::Packed *Emitter::findPacked(const Tensor &tensor) const {
  auto found = packed.find(tensor.value);
  return found == packed.end() ? nullptr : &found->second;
}

Expr Emitter::decode(const Packed &source, ArrayRef<Size> shape, Point point) {
  int64_t perWord = source.format->perWord();
  if (perWord == 1)
    return source.format->decodeHeld(read(source.words, point), {});
  Exprs at(point);
  if (source.words.shape.size() != shape.size()) {
    at = {index(0)};
    for (auto [size, i] : llvm::zip_equal(shape, point))
      at[0] = at[0] * index(size) + i;
  }
  Expr place = at.back() % perWord;
  at.back() = at.back() / perWord;
  return source.format->decodeHeld(read(source.words, at), place);
}

Tensor Emitter::unpack(const Tensor &words, const Format &format,
                       ArrayRef<Size> shape) {
  Packed source = {refresh(words), &format};
  Type held = format.heldType(b);
  Tensor result =
      format.perWord() == 1
          ? map(held, words,
                [&](Elements x) { return format.decodeHeld(x[0], {}); })
          : compute(held, shape, {}, words, [&](Point point, Elements) {
              return decode(source, shape, point);
            });
  if (!result.known)
    packed.try_emplace(result.value, source);
  return result.holding(format);
}

Tensor Emitter::pack(const Tensor &numbers) {
  const Format &format = *numbers.findPacking();
  Type word = format.declaredType(b);
  int64_t perWord = format.perWord();
  if (perWord > 1 && numbers.rank() == 0)
    refuse("a single number of {} bits cannot be stored", format.bits);
  Shape shape = numbers.shape;
  if (perWord > 1)
    shape.back() = divide(shape.back(), perWord, "a row of packed numbers");
  if (const Packed *source = findPacked(numbers);
      source && source->words.rank() == numbers.rank() &&
      source->words.element() == word)
    return refresh(source->words);
  if (perWord == 1)
    return map(word, numbers, [&](Elements x) { return x[0].to(word); });
  return compute(word, shape, {}, numbers, [&](Point point, Elements) {
    Exprs at(point);
    Expr fields = i32Constant(scalars(), 0);
    for (int64_t place : llvm::seq(perWord)) {
      at.back() = point.back() * perWord + place;
      Expr field = read(numbers, at).toI32() & ((1 << format.bits) - 1);
      fields = fields | (field << (place * format.bits));
    }
    return fields.to(word);
  });
}

Tensors Emitter::share(StringRef what, ArrayRef<Value> key,
                       function_ref<Tensors()> make) {
  std::vector<const void *> parts = {b.getBlock()};
  for (Value value : key)
    parts.push_back(value.getAsOpaquePointer());
  auto [entry, isNew] = shared.try_emplace({what.str(), parts});
  if (isNew)
    entry->second = make();
  return entry->second;
}

Expr Emitter::read(const Tensor &table, Point point) {
  if (const Packed *source = findPacked(table))
    return decode(*source, table.shape, point);
  if (!isFolding) {
    auto op = tensor::ExtractOp::create(b, table.value, unwrap(point));
    op->setAttr(kClampAttr, b.getUnitAttr());
    return {b, op};
  }
  if (table.known->empty())
    return attn::constant(prologue, table.element(), 0);
  ArrayRef<int64_t> shape = shapeOf(table.value);
  return pick(*table.known, positionOf(prologue, shape, point));
}

/// Makes the failed checks of an op name the node.
void Emitter::label(Value value) {
  if (auto node = dyn_cast<NameLoc>(b.getLoc()))
    value.getDefiningOp()->setAttr(kLabelAttr, node.getName());
}

Expr Emitter::gather(const Tensor &table, Point point) {
  if (isFolding)
    return read(table, point);
  if (const Packed *source = findPacked(table);
      source && source->format->perWord() == 1)
    return source->format->decodeHeld(gather(source->words, point), {});
  Value element = tensor::ExtractOp::create(b, table.value, unwrap(point));
  label(element);
  return {b, element};
}

void Emitter::require(Expr condition, const Twine &message,
                      ArrayRef<Expr> values) {
  if (isFolding)
    return symbols.require(condition, message,
                           llvm::map_to_vector(values, [&](Expr value) {
                             return symbols.sizeOf(value);
                           }));
  std::string node = withoutPlaceholders(cast<NameLoc>(b.getLoc()).getName());
  if (symbols.excuse)
    condition = condition | Expr(b, *symbols.excuse);
  RequireOp::create(b, condition, node + ": " + message.str(), unwrap(values));
}

Expr Emitter::locate(Expr given, const Size &size, bool isNonNegative,
                     bool isChecked) {
  Expr position = given.toIndex(), length = index(size);
  if (isChecked || isFolding) {
    Expr isHighEnough = position >= -length;
    require(isHighEnough & (position < length),
            "the index {} is outside a dimension of {}", {position, length});
  }
  if (isNonNegative)
    return position;
  Expr fromEnd = position + length;
  return select(position < 0, fromEnd, position);
}

Expr Emitter::divideIntegers(Expr lhs, Expr rhs, bool takesRemainder) {
  Builder &at = scalars();
  if (isFolding) {
    require(notEqual(rhs, 0), "the divisor is 0", {});
    if (symbols.excuse && !rhs.asConstant())
      rhs = select(*symbols.excuse, 1, rhs);
    return {at, takesRemainder ? at.createOrFold<arith::RemSIOp>(lhs, rhs)
                               : at.createOrFold<arith::DivSIOp>(lhs, rhs)};
  }
  Value result = takesRemainder ? Value(arith::RemSIOp::create(at, lhs, rhs))
                                : arith::DivSIOp::create(at, lhs, rhs);
  label(result);
  return {at, result};
}

Tensor Emitter::evaluate(Type element, ArrayRef<Size> shape,
                         ArrayRef<Operand> operands,
                         function_ref<Expr(Point, Elements)> body) {
  llvm::SaveAndRestore folding(isFolding, true);
  RankedTensorType type = typeOf(shape, element);
  SmallVector<Value> results;
  for (int64_t position : llvm::seq(type.getNumElements())) {
    Exprs point, elements;
    for (int64_t i : delinearize(position, computeStrides(type.getShape())))
      point.push_back(indexConstant(prologue, i));
    for (const auto &[tensor, loops] : operands)
      elements.push_back(read(
          tensor, llvm::map_to_vector(ArrayRef(loops).take_back(tensor.rank()),
                                      [&](int64_t i) { return point[i]; })));
    results.push_back(body(point, elements));
  }
  return fromScalars(element, shape, results);
}

Tensor Emitter::compute(Type element, ArrayRef<Size> shape,
                        ArrayRef<Operand> operands, ArrayRef<Tensor> tables,
                        function_ref<Expr(Point, Elements)> body) {
  if (isSmall(typeOf(shape, element)) &&
      llvm::all_of(tables, [](const Tensor &x) { return bool(x.known); }) &&
      llvm::all_of(operands,
                   [](const Operand &x) { return bool(x.tensor.known); }))
    return evaluate(element, shape, operands, body);

  auto isScalar = [](const Tensor &x) {
    return x.known && x.known->size() == 1;
  };
  SmallVector<Indexed> inputs;
  for (const auto &[tensor, loops] : operands) {
    const Packed *source = findPacked(tensor);
    if (!isScalar(tensor) && (!source || source->format->perWord() == 1))
      inputs.emplace_back(refresh(source ? source->words : tensor).value,
                          loops);
  }
  Indexed output = whole(createEmpty(shape, element));
  Value result = mapTensors(b, inputs, output, [&](Elements arguments) {
    Exprs point, elements;
    for (int64_t loop : output.loops)
      point.push_back(loopIndex(b, loop));
    auto elementOf = [&](const Tensor &tensor, ArrayRef<int64_t> loops) {
      if (isScalar(tensor))
        return inlined(tensor.known->front());
      const Packed *source = findPacked(tensor);
      if (!source)
        return arguments.consume_front();
      if (source->format->perWord() == 1)
        return source->format->decodeHeld(arguments.consume_front(), {});
      Exprs at;
      for (auto [size, loop] :
           llvm::zip(tensor.shape, loops.take_back(tensor.rank())))
        at.push_back(size == 1 ? index(0) : point[loop]);
      return decode(*source, tensor.shape, at);
    };
    for (const auto &[tensor, loops] : operands)
      elements.push_back(elementOf(tensor, loops));
    return body(point, elements);
  });
  return withShape(result, shape);
}

Tensor Emitter::map(Type element, ArrayRef<Tensor> inputs,
                    function_ref<Expr(Elements)> body) {
  Shape shape;
  for (const Tensor &input : inputs)
    shape = broadcast(shape, input.shape);
  auto operands = llvm::map_to_vector<2>(inputs, [&](const Tensor &input) {
    return Operand{within(input, shape), loopRange(0, std::ssize(shape))};
  });
  return compute(element, shape, operands, {},
                 [&](Point, Elements elements) { return body(elements); });
}

Tensor Emitter::reduce(Type element, ArrayRef<Size> sizes,
                       ArrayRef<Operand> operands, ArrayRef<int64_t> kept,
                       Term initial, function_ref<Expr(Elements)> body) {
  Shape shape =
      llvm::map_to_vector<4>(kept, [&](int64_t loop) { return sizes[loop]; });
  auto inputs = llvm::map_to_vector<2>(operands, [&](const Operand &operand) {
    return Indexed(refresh(operand.tensor).value, operand.loops);
  });
  Value first = attn::constant(prologue, element, initial);
  Value filled = linalg::FillOp::create(b, first, createEmpty(shape, element))
                     .getResult(0);
  return withShape(mapTensors(b, inputs, {filled, kept}, body), shape);
}

Tensor Emitter::convert(const Tensor &tensor, Type element) {
  if (tensor.element() == element)
    return tensor;
  if (element.isF32() && asFloats.contains(tensor.value))
    return asFloats.at(tensor.value);
  Tensor result = map(element, tensor, [&](Elements x) {
    return element.isInteger(1) ? notEqual(x[0], 0) : x[0].to(element);
  });
  result.isNonNegative |= tensor.isNonNegative && element.isInteger(64);
  return result;
}

} // namespace attn::import
