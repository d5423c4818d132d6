// The ops of the fused level. The labels are Spec.md's.

#include "dialect/Loads.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"
#include "mlir/Bytecode/BytecodeImplementation.h"

using namespace mlir;
using namespace attn;

/// Without the loads.
constexpr unsigned kAttentionRegions = 4;
constexpr std::array<StringRef, 4> kLaterRegions = {"weight", "load_query",
                                                    "load_key", "load_value"};

void AttentionOp::build(OpBuilder &, OperationState &state, Value query,
                        Value key, Value value, ValueRange outputs) {
  state.addOperands({query, key, value});
  state.addOperands(outputs);
  state.getOrAddProperties<Properties>().operandSegmentSizes = {
      1, 1, 1, 0, 0, 0, static_cast<int32_t>(outputs.size())};
  llvm::append_range(
      state.types,
      llvm::make_filter_range(outputs.getTypes(), llvm::IsaPred<TensorType>));
  while (state.regions.size() < kAttentionRegions)
    state.addRegion();
}

Region &AttentionOp::getWeight() {
  static Region absent;
  return getLaterRegions().empty() ? absent : getLaterRegions().front();
}

MutableArrayRef<Region> AttentionOp::getLoadRegions() {
  return getLaterRegions().drop_front(getLaterRegions().empty() ? 0 : 1);
}

ParseResult AttentionOp::parseLaterRegions(
    OpAsmParser &parser, SmallVectorImpl<std::unique_ptr<Region>> &regions) {
  for (StringRef keyword : kLaterRegions) {
    regions.push_back(std::make_unique<Region>());
    if (succeeded(parser.parseOptionalKeyword(keyword)) &&
        parser.parseRegion(*regions.back()))
      return failure();
  }
  if (llvm::all_of(llvm::drop_begin(regions),
                   [](const auto &region) { return region->empty(); }))
    regions.truncate(1);
  return success();
}

void AttentionOp::printLaterRegions(OpAsmPrinter &printer, AttentionOp op,
                                    RegionRange) {
  for (auto [keyword, region] : llvm::zip(kLaterRegions, op.getLaterRegions()))
    if (!region.empty()) {
      printer << ' ' << keyword << ' ';
      printer.printRegion(region);
    }
}

/// By name, so that a new attribute leaves stored bytecode readable.
void AttentionOp::writeProperties(DialectBytecodeWriter &writer) {
  writer.writeOptionalAttribute((*this)->getPropertiesAsAttribute());
}

LogicalResult AttentionOp::readProperties(DialectBytecodeReader &reader,
                                          OperationState &state) {
  auto &properties = state.getOrAddProperties<Properties>();
  Attribute first;
  if (failed(reader.readOptionalAttribute(first)))
    return failure();
  if (isa_and_present<DictionaryAttr>(first))
    return setPropertiesFromAttr(properties, first,
                                 [&] { return reader.emitError(); });

  // Version 1 stored them by position.
  properties.key_layout = dyn_cast_if_present<DenseI64ArrayAttr>(first);
  auto read = [&](auto &...attributes) {
    return (succeeded(reader.readOptionalAttribute(attributes)) && ...);
  };
  if (!read(properties.output_layout, properties.query_layout, properties.scale,
            properties.schedule, properties.unnormalized,
            properties.value_layout))
    return failure();
  return reader.readSparseArray(
      MutableArrayRef(properties.operandSegmentSizes));
}

LogicalResult AttentionOp::stateShapes(ShapeFacts &facts) {
  // C5
  if (getOutputs().empty() || getOutputs().size() > (getUnnormalized() ? 2 : 3))
    return emitOpError("needs one output, and at most a row statistic or a "
                       "softmax's shift and sum");

  AttentionExtents extents = {.pageTable = getPageTable()};
  if (failed(viewOperands(*this, extents)) ||
      failed(stateOperands(*this, extents, facts)))
    return failure();

  // C5
  ArrayRef<Extent> rows = ArrayRef(extents.output).drop_back();
  for (Value statistic : getOutputs().drop_front())
    if (!facts.allEqual(extentsOf(statistic), rows))
      return emitOpError() << "needs a "
                           << (getReduction()             ? "reduction"
                               : getOutputs().size() == 2 ? "log-sum-exp"
                                                          : "shift and a sum")
                           << " of " << toString(rows) << ", not "
                           << toString(shapeOf(statistic));

  if (SizeChecks *checks = facts.checks) {
    auto requireElements = [&](ValueRange captures, Expr unused) {
      for (Value capture : captures)
        for (Extent extent : extentsOf(capture))
          checks->requireElements(extent, unused);
    };
    Expr noKeys = equal(sizeOf(checks->b, atRows(extents.key)), 0);
    if (getPageTable())
      noKeys = noKeys | checks->isEmpty(getPageTable());
    Expr noOutput = checks->isEmpty(getOutputs()[0]);
    requireElements(getCaptures(), noKeys | noOutput);
    requireElements(getEpilogueCaptures(), noOutput);
  }
  // C12
  for (NormalizeOp norm : getEpilogue().getOps<NormalizeOp>())
    if (IntegerAttr groups = norm.getGroupsAttr();
        groups && groups.getInt() > 1 &&
        !facts.splits(extents.output.back(), groups.getInt(), "groups"))
      return emitOpError() << "cannot divide the rows of "
                           << toString(extents.output) << " into "
                           << groups.getInt() << " groups";
  // C14
  return verifySegments(*this, getSegments(), extents);
}

LogicalResult AttentionOp::verify() {
  // C10
  if (!getScale().isFiniteNonZero() || getScale().isNegative())
    return emitOpError("needs a positive finite scale");
  // C11
  bool hasStatistic = getOutputs().size() == 2;
  if (getReduction().has_value() != (getUnnormalized() && hasStatistic))
    return emitOpError("needs a reduction if and only if it is unnormalized "
                       "and has two outputs");
  if (getReduction() && !getElementTypeOrSelf(getOutputs()[1]).isF32())
    return emitOpError("needs an f32 output for its reduction");
  // C5
  if (getOutputs().size() == 3 &&
      !llvm::all_of(getOutputs().drop_front(), [](Value statistic) {
        return getElementTypeOrSelf(statistic).isF32();
      }))
    return emitOpError("needs f32 outputs for its shift and its sum");
  if (getLaterRegions().size() > 1 &&
      getLaterRegions().size() != kLaterRegions.size())
    return emitOpError() << "has more than " << kAttentionRegions
                         << " regions, but not one more for each of Q, K and V";
  // C15
  if ((getLoad(kQuery) && getQueryLayout()) ||
      (getLoad(kKey) && getKeyLayout()) ||
      (getLoad(kValue) && getValueLayout()))
    return emitOpError("cannot give a layout to an operand that it computes");
  if (failed(verifyLoads(*this)))
    return failure();
  return verifyAttentionRegions(*this);
}

SmallVector<ScalarRegion> AttentionOp::getScalarRegions() {
  return describeAttentionRegions(*this, IndexType::get(getContext()));
}

void AttentionOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

LogicalResult ReadOp::verify() {
  // C1
  unsigned rank = getTable().getType().getRank();
  if (getIndices().size() != rank)
    return emitOpError() << "needs " << rank << " indices, not "
                         << getIndices().size();
  return success();
}

LogicalResult RequireOp::verify() {
  // C1
  if (getMessage().count("{}") != getValues().size())
    return emitOpError("needs one value for each {} in its message");
  return success();
}
