// The products outside an attention. The labels are Spec.md's.

#include "dialect/ProductOps.h"
#include "dialect/Loads.h"
#include "dialect/MapTensors.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"
#include "mlir/Bytecode/BytecodeImplementation.h"

using namespace mlir;

namespace attn {

/// `columns` differs from `rows` where the result goes to a cache.
static LogicalResult stateRotation(Operation *op, Value rows, Value columns,
                                   Value table, int64_t headWidth,
                                   ShapeFacts &facts) {
  auto refuse = [&] {
    return op->emitOpError()
           << "cannot rotate " << toString(shapeOf(rows)) << " in heads of "
           << headWidth << " by " << toString(shapeOf(table));
  };
  if (rankOf(rows) < 2 || rankOf(table) < 3 ||
      Extent(table, -2).staticSize() != 2 ||
      !facts.equal({table, -3}, {rows, -2}) ||
      !facts.leads(table, rankOf(table) - 3, rows))
    return refuse();
  int64_t width = shapeOf(table).back();
  if (width < 2 || width % 2 != 0 || (headWidth != 0 && headWidth < width))
    return refuse();
  if (headWidth ? !facts.splits({columns, -1}, headWidth, "channels of a head")
                : !facts.atLeast({columns, -1}, width, "channels are rotated"))
    return refuse();
  return success();
}

LogicalResult RotateOp::stateShapes(ShapeFacts &facts) {
  // C1
  if (failed(stateRotation(*this, getInput(), getInput(), getTable(),
                           getHeadWidthAttr().getInt(), facts)))
    return failure();
  return facts.give(formulasOf(getInput()));
}

SmallVector<Value> RotateOp::decompose(Builder &b) {
  Value input = getInput();
  Type type = getComputeType(*this);
  ArrayRef<int64_t> table = getTable().getType().getShape();
  int64_t width = table.back(), headWidth = getHeadWidthAttr().getInt();
  Value empty = createEmptyLike(b, input);
  return {mapTensors(b, whole(input), whole(empty), [&](ArrayRef<Expr> x) {
    Exprs point = getPoint(b, input);
    // Vectors divide quickly only in 32 bits. Channels that stay as they are
    // read the table too, and wrap around so that the reads stay consecutive.
    Expr column = point.back().toI32();
    Expr channel = headWidth ? column % headWidth : column;
    Expr own = channel % width;
    Expr partner = getPairing() == Pairing::Interleaved
                       ? own ^ 1
                       : (own + width / 2) % width;
    auto factor = [&](int64_t row) {
      Exprs at;
      for (auto [size, index] : llvm::zip(table.drop_back(3), point))
        at.push_back(size == 1 ? indexConstant(b, 0) : index);
      at.append({atRows(point), indexConstant(b, row), own.toIndex()});
      return extract(b, getTable(), at);
    };
    point.back() = (column - channel + partner).toIndex();
    Expr other = extract(b, input, point);
    Expr turned = x[0].to(type) * factor(0).to(type);
    turned = turned + other.to(type) * factor(1).to(type);
    return select(channel < width, turned.to(x[0].type()), x[0]);
  })};
}

void ProductOp::build(OpBuilder &b, OperationState &state, Value input,
                      ValueRange weights, ValueRange captures,
                      ValueRange outputs) {
  build(b, state, outputs.getTypes(), input, weights, /*rotation=*/Value(),
        /*positions=*/Value(), captures, outputs, /*transpose_input=*/false,
        /*transpose_weights=*/false, /*packed=*/false, PairingAttr(),
        DenseI64ArrayAttr(), /*codes=*/DictionaryAttr(),
        /*may_round_input=*/false, /*input_is_bytes=*/false,
        /*bodiesCount=*/outputs.size());
}

std::optional<Codes> Codes::read(DictionaryAttr attribute) {
  if (!attribute)
    return std::nullopt;
  auto number = [&](StringRef name) {
    auto given = attribute.getAs<IntegerAttr>(name);
    return given && given.getType().isSignlessInteger(64) ? given.getInt() : -1;
  };
  Codes codes = {number("bits"), number("block"), number("blocks")};
  if (auto scale = attribute.getAs<TypeAttr>("scale");
      scale && isa<Float16Type, BFloat16Type, Float32Type>(scale.getValue()))
    codes.scale = cast<FloatType>(scale.getValue());
  if (number("zero") >= 0)
    codes.zero = number("zero");
  if (!llvm::is_contained({2, 4, 8}, codes.bits) || codes.block < 1 ||
      codes.block % 16 != 0 || codes.blocks < 1 ||
      codes.blocks > kMaxSize / codes.block ||
      codes.zero.value_or(0) >> codes.bits != 0 ||
      codes.write(attribute.getContext()) != attribute)
    return std::nullopt;
  return codes;
}

DictionaryAttr Codes::write(MLIRContext *context) const {
  mlir::Builder b(context);
  NamedAttrList fields;
  fields.set("bits", b.getI64IntegerAttr(bits));
  fields.set("block", b.getI64IntegerAttr(block));
  fields.set("blocks", b.getI64IntegerAttr(blocks));
  if (scale)
    fields.set("scale", TypeAttr::get(scale));
  if (zero)
    fields.set("zero", b.getI64IntegerAttr(*zero));
  return fields.getDictionary(context);
}

ParseResult
ProductOp::parseBodies(OpAsmParser &parser,
                       SmallVectorImpl<std::unique_ptr<Region>> &regions) {
  auto parseList = [&] {
    return parser.parseCommaSeparatedList([&] {
      return parser.parseRegion(
          *regions.emplace_back(std::make_unique<Region>()));
    });
  };
  if (parseList())
    return failure();
  return parser.parseOptionalKeyword("loads") ? ParseResult(success())
                                              : parseList();
}

void ProductOp::printBodies(OpAsmPrinter &printer, ProductOp op, RegionRange) {
  auto print = [&](Region &region) { printer.printRegion(region); };
  llvm::interleaveComma(op.getEpilogues(), printer, print);
  if (!op.hasLoads())
    return;
  printer << " loads ";
  llvm::interleaveComma(op.getLoadRegions(), printer, print);
}

unsigned ProductOp::getRank() { return rankOf(getRowExtent(0).tensor); }

Extent ProductOp::getRowExtent(int64_t i) {
  return {getPositions() ? getInput() : getOutputs()[0], i};
}

Extent ProductOp::getDepth() {
  return {getInput(), getTransposeInput() ? kRows : kColumns};
}

bool ProductOp::isCache(unsigned output) {
  return getPositions() && rankOf(getOutputs()[output]) == getRank() + 1;
}

static LogicalResult verifyCache(ProductOp op, Value cache) {
  Shape shape = shapeOf(cache);
  ShapeFacts facts;
  if (atHeads(shape) > 0 && atColumns(shape) > 0 &&
      facts.equalLeading(op.getInput(), cache, op.getRank() - 2) &&
      facts.leads(op.getPositions(), rankOf(op.getPositions()), op.getInput()))
    return success();
  return op.emitOpError() << "cannot append the products of "
                          << toString(shapeOf(op.getInput())) << " to "
                          << toString(shape);
}

static LogicalResult verifyShapes(ProductOp op, Shape weight, Shape output) {
  SmallVector<int64_t> input(shapeOf(op.getInput()));
  if (op.getTransposeInput())
    std::swap(atRows(input), atColumns(input));
  auto refuse = [&] {
    return op.emitOpError() << "cannot multiply " << toString(input) << " by "
                            << toString(weight) << " into " << toString(output);
  };
  if (std::min(weight.size(), output.size()) < 2 ||
      failed(verifyCompatibleShape(
          output.drop_back(),
          shapeOf(op.getRowExtent(0).tensor).drop_back())) ||
      !mayEqual(atRows(input), atRows(output)) || !mayServe(input, output))
    return refuse();
  if (op.getPacked())
    return success();
  int64_t depth = atRows(weight), width = weight.back();
  if (op.getTransposeWeights())
    std::swap(depth, width);
  if (!mayEqual(input.back(), depth) || !mayEqual(output.back(), width) ||
      !mayServe(weight, output) ||
      (weight.size() > 2 && op.getWeights().size() > 1))
    return refuse();
  return success();
}

/// By name, so that a new attribute leaves stored bytecode readable.
void ProductOp::writeProperties(DialectBytecodeWriter &writer) {
  writer.writeOptionalAttribute((*this)->getPropertiesAsAttribute());
}

LogicalResult ProductOp::readProperties(DialectBytecodeReader &reader,
                                        OperationState &state) {
  auto &properties = state.getOrAddProperties<Properties>();
  Attribute first;
  if (failed(reader.readOptionalAttribute(first)))
    return failure();
  if (isa_and_present<DictionaryAttr>(first))
    return setPropertiesFromAttr(properties, first,
                                 [&] { return reader.emitError(); });

  // Versions 1 and 2 stored them by position, and had no `positions`.
  properties.head_widths = dyn_cast_if_present<DenseI64ArrayAttr>(first);
  std::array<int32_t, 5> sizes{};
  if (failed(reader.readOptionalAttribute(properties.packed)) ||
      failed(reader.readOptionalAttribute(properties.pairing)) ||
      failed(reader.readOptionalAttribute(properties.transpose_weights)) ||
      failed(reader.readSparseArray(MutableArrayRef(sizes))))
    return failure();
  properties.operandSegmentSizes = {sizes[0], sizes[1], sizes[2],
                                    0,        sizes[3], sizes[4]};
  return success();
}

LogicalResult ProductOp::verify() {
  // C1
  size_t count = getWeights().size();
  if (count == 0 || getOutputs().size() != count ||
      getEpilogues().size() != count)
    return emitOpError("needs an output and an epilogue for each weight");
  // C7
  if (!getLoadRegions().empty() && getLoadRegions().size() != countMatrices())
    return emitOpError("needs no load region, or one for the input and one for "
                       "each weight");
  if (failed(verifyLoads(*this)))
    return failure();
  // C8
  if (getPacked() && hasLoads())
    return emitOpError("cannot have load regions if it is packed");
  if (getCodes() && (!getPacked() || !Codes::read(getCodesAttr()) ||
                     !getElementTypeOrSelf(getWeights()[0]).isF32()))
    return emitOpError() << "cannot have weights of the codes "
                         << getCodesAttr();
  // C2
  if (!llvm::all_equal(llvm::map_range(getWeights(), [](Value weight) {
        return getElementTypeOrSelf(weight);
      })))
    return emitOpError("needs weights of one element type");
  // C3
  if (rankOf(getInput()) < 2 || getRank() < 2)
    return emitOpError("needs matrices for its input and its outputs");
  // C6
  if (getPositions() && getTransposeInput())
    return emitOpError("cannot append the products of a transposed input");
  for (auto [i, weight, output] : llvm::enumerate(getWeights(), getOutputs())) {
    SmallVector<int64_t> rows(shapeOf(output));
    // C6
    if (isCache(i)) {
      if (failed(verifyCache(*this, output)))
        return failure();
      int64_t width = atHeads(rows) * atColumns(rows);
      rows = llvm::to_vector(shapeOf(getInput()));
      atColumns(rows) = width;
    }
    // C3
    if (failed(verifyShapes(*this, shapeOf(weight), rows)))
      return failure();
  }
  // C4
  if (!getRotation())
    return success();
  if (!getPairing() || !getHeadWidths() || getHeadWidths()->size() != count)
    return emitOpError("needs a pairing, and a head width for each output");
  ShapeFacts facts;
  for (auto [i, output, headWidth] :
       llvm::enumerate(getOutputs(), *getHeadWidths()))
    if (headWidth &&
        failed(stateRotation(*this, isCache(i) ? getInput() : output, output,
                             getRotation(), headWidth, facts)))
      return failure();
  return success();
}

SmallVector<ScalarRegion> ProductOp::getScalarRegions() {
  // C5
  auto regions = llvm::map_to_vector(getEpilogues(), [&](Region &epilogue) {
    return ScalarRegion{.region = &epilogue,
                        .name = "score",
                        .floats = 1,
                        .rank = getRank(),
                        .captures = getCaptures()};
  });
  // C7
  regions.append(describeLoads(*this));
  return regions;
}

void ProductOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

} // namespace attn
