// The constraints of attn.dequantize and attn.quantize. The labels are
// Spec.md's.

#include "dialect/QuantizedOps.h"

#include "dialect/Quantization.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"

using namespace mlir;

namespace attn {

static constexpr StoredFormat kFormats[] = {
    {"int8", NumberFormat::ofSigned(8), 1},
    {"uint8", NumberFormat::ofUnsigned(8), 1},
    {"int4", NumberFormat::ofSigned(4), 2},
    {"uint4", NumberFormat::ofUnsigned(4), 2},
    {"f8E4M3FN", NumberFormat::ofE4M3(), 1},
    {"f8E5M2", NumberFormat::ofE5M2(), 1},
    {"q8_0", NumberFormat::ofSigned(8), 32},
    {"q4_0", NumberFormat::ofUnsigned(4), 32},
};

const StoredFormat *StoredFormat::find(StringRef name) {
  const StoredFormat *found = llvm::find_if(
      kFormats, [&](const StoredFormat &own) { return own.name == name; });
  return found == std::end(kFormats) ? nullptr : found;
}

ParseResult parseFormatName(OpAsmParser &parser, StringAttr &name) {
  StringRef keyword;
  if (parser.parseKeyword(&keyword))
    return failure();
  name = parser.getBuilder().getStringAttr(keyword);
  return success();
}

void printFormatName(OpAsmPrinter &printer, Operation *, StringAttr name) {
  printer << name.getValue();
}

SmallVector<int64_t> padBlock(ArrayRef<int64_t> block, int64_t rank) {
  SmallVector<int64_t> all(rank - block.size(), 1);
  llvm::append_range(all, block);
  return all;
}

SmallVector<int64_t> findBlock(Value table, Shape shape, OptionalBlock block) {
  int64_t rank = rankOf(table);
  SmallVector<int64_t> given = padBlock(block.value_or(Shape()), shape.size());
  SmallVector<int64_t> own(ArrayRef(given).take_back(rank));
  for (auto [i, size] : llvm::enumerate(shape.take_back(rank))) {
    int64_t count = shapeOf(table)[i];
    if (count == 1)
      own[i] = kWholeDimension;
    else if (!block && count > 0 && size > count)
      own[i] = size / count;
  }
  return own;
}

/// The sizes of `tensor`, with each `from` of its last dimension become `to`.
static FailureOr<SizeFormulas> resizeRows(Operation *op, Value tensor,
                                          int64_t from, int64_t to) {
  if (from == to)
    return formulasOf(tensor);
  // C2
  int64_t width = shapeOf(tensor).back();
  if (ShapedType::isDynamic(width) || width % from != 0)
    return op->emitOpError()
           << "needs a static last dimension that is a multiple of " << from
           << ", not " << toString(shapeOf(tensor));
  SizeFormulas sizes = formulasOf(tensor, 1);
  sizes.emplace_back(width / from * to);
  return sizes;
}

/// None if blocks cannot fill `size`.
static std::optional<SizeFormula>
countBlocks(ShapeFacts &facts, const SizeFormula &size, int64_t block) {
  if (block == kWholeDimension)
    return SizeFormula(1);
  if (block == 1)
    return size;
  std::optional<Extent> extent = size.asExtent();
  if (!extent)
    return mayDivide(block, size.staticSize())
               ? std::optional(SizeFormula(size.staticSize() / block))
               : std::nullopt;
  if (facts.checks)
    facts.checks->requireOf(
        *extent, block, "which blocks of {} do not fill",
        [](Expr whole, Expr part) { return equal(whole % part, 0); });
  return mayDivide(block, size.staticSize())
             ? std::optional(SizeFormula::quotient(*extent, block))
             : std::nullopt;
}

static bool coversBlocks(ShapeFacts &facts, Value table,
                         ArrayRef<SizeFormula> sizes, OptionalBlock block) {
  if (rankOf(table) > std::ssize(sizes))
    return false;
  SmallVector<int64_t> own = findBlock(table, getStaticShape(sizes), block);
  for (auto [i, size] : llvm::enumerate(sizes.take_back(own.size()))) {
    std::optional<SizeFormula> count = countBlocks(facts, size, own[i]);
    if (!count || !facts.unify(*count, Extent(table, i)))
      return false;
  }
  return true;
}

/// The format of `op`, whose first operand is `source`.
template <typename Op>
static const StoredFormat *stateFormat(Op op, Value source) {
  // C1
  const StoredFormat *format = StoredFormat::find(op.getFormat());
  if (!format) {
    InFlightDiagnostic error = op.emitOpError()
                               << "has no format '" << op.getFormat()
                               << "'; the formats are ";
    llvm::interleaveComma(llvm::map_range(kFormats,
                                          [](const StoredFormat &own) {
                                            return StringRef(own.name);
                                          }),
                          error);
    return nullptr;
  }
  // C2
  if (rankOf(source) > 0)
    return format;
  op.emitOpError("needs at least one dimension");
  return nullptr;
}

/// C1, for the numbers.
static LogicalResult verifyStorage(Operation *op, const StoredFormat &format,
                                   Value numbers) {
  Type type = getElementTypeOrSelf(numbers);
  if (type.isInteger() ||
      (format.numbers.isFloat() &&
       type == format.numbers.getFloatType(op->getContext())))
    return success();
  return op->emitOpError() << "cannot hold " << format.name << " in " << type;
}

/// `sizes` are those of the floats.
template <typename Op>
static LogicalResult stateScales(Op op, const StoredFormat &format,
                                 ArrayRef<SizeFormula> sizes,
                                 ShapeFacts &facts) {
  // C3
  OptionalBlock block = op.getBlock();
  if (format.holdsScales() && (op.getScale() || op.getZero() || block))
    return op.emitOpError() << "takes no scale, zero point or block: those of "
                            << format.name << " are fixed";
  if (format.numbers.isFloat() && op.getZero())
    return op.emitOpError() << "takes no zero point for " << format.name;
  // C4
  if (block &&
      (block->size() > sizes.size() || llvm::any_of(*block, [](int64_t size) {
         return size < 0 || size > kMaxSize;
       })))
    return op.emitOpError() << "cannot cut " << toString(getStaticShape(sizes))
                            << " into blocks of [" << *block << "]";
  // C5
  for (auto [table, noun] :
       {std::pair<Value, StringRef>(op.getScale(), "scale"),
        {op.getZero(), "zero point"}})
    if (table && !coversBlocks(facts, table, sizes, block))
      return op.emitOpError() << "needs a " << noun << " for each block of "
                              << toString(getStaticShape(sizes)) << ", not "
                              << toString(shapeOf(table));
  return success();
}

LogicalResult DequantizeOp::stateShapes(ShapeFacts &facts) {
  const StoredFormat *format = stateFormat(*this, getNumbers());
  if (!format || failed(verifyStorage(*this, *format, getNumbers())))
    return failure();
  FailureOr<SizeFormulas> sizes =
      resizeRows(*this, getNumbers(), format->getBytes(), format->count);
  if (failed(sizes) || failed(stateScales(*this, *format, *sizes, facts)))
    return failure();
  return facts.give(*sizes);
}

LogicalResult QuantizeOp::stateShapes(ShapeFacts &facts) {
  const StoredFormat *format = stateFormat(*this, getInput());
  if (!format)
    return failure();
  SizeFormulas floats = formulasOf(getInput());
  FailureOr<SizeFormulas> sizes =
      resizeRows(*this, getInput(), format->count, format->getBytes());
  if (failed(sizes) || failed(stateScales(*this, *format, floats, facts)))
    return failure();
  (void)facts.give(*sizes);
  if (countFound() == 0)
    return success();
  // C6
  if (getScale() || getZero() || !getBlock() ||
      (getSymmetric() && getAsymmetric()))
    return emitOpError("finds scales in one way, with a 'block' and without "
                       "'scale' or 'zero'");
  // C4
  SizeFormulas blocks;
  for (auto [size, block] :
       llvm::zip_equal(floats, padBlock(*getBlock(), std::ssize(floats)))) {
    std::optional<SizeFormula> count = countBlocks(facts, size, block);
    if (!count)
      return emitOpError() << "cannot cut " << toString(shapeOf(getInput()))
                           << " into blocks of [" << *getBlock() << "]";
    blocks.push_back(*count);
  }
  facts.results.append(countFound(), blocks);
  return success();
}

LogicalResult QuantizeOp::verify() {
  const StoredFormat &format = *StoredFormat::find(getFormat());
  // C7
  if (getFound().size() != countFound())
    return emitOpError() << "gives " << 1 + countFound() << " results, not "
                         << getNumResults();
  if (countFound() > 0 && getElementTypeOrSelf(getFound()[0]).isInteger())
    return emitOpError("finds scales that are floats");
  // C8
  if (getSymmetric() && format.numbers.lowest == 0)
    return emitOpError() << "needs 'asymmetric' for " << format.name
                         << ", which has no negative numbers";
  if (getAsymmetric() && format.numbers.isFloat())
    return emitOpError() << "finds no zero point for " << format.name;
  return verifyStorage(*this, format, getNumbers());
}

} // namespace attn
