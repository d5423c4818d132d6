// Verifiers and syntax of the graph level. The labels are Spec.md's.

#include "dialect/Shapes.h"

using namespace mlir;
using namespace attn;

// Shape inference checks C1 to C4.
LogicalResult MatmulOp::verify() { return verifyResultShape(*this); } // C5

LogicalResult ScaleOp::verify() {
  // C1
  if ((getFactor() != nullptr) == getConstant().has_value())
    return emitOpError("needs either a constant or a factor");
  return success();
}

LogicalResult MaskOp::verify() {
  Shape scores = shapeOf(getInput());
  // C1
  if ((getRule() != nullptr) == getAlignment().has_value())
    return emitOpError("needs either an alignment or an operand");
  // C2
  if (isCausal() && scores.size() < 2)
    return emitOpError() << "needs queries and keys to be causal, not "
                         << toString(scores);
  // C3
  if (!isCausal() && !mayBroadcast(shapeOf(getRule()), scores))
    return emitOpError() << "cannot broadcast " << toString(shapeOf(getRule()))
                         << " to the scores' " << toString(scores);
  return success();
}

LogicalResult SoftmaxOp::verify() {
  Shape scores = shapeOf(getInput());
  // C1
  if (scores.empty())
    return emitOpError("needs a dimension to normalise");
  // C2
  if (getSink() && (scores.size() < 2 ||
                    !mayBroadcast(shapeOf(getSink()), scores.drop_back(2))))
    return emitOpError() << "cannot broadcast the sink's "
                         << toString(shapeOf(getSink())) << " to the batch of "
                         << toString(scores);
  return success();
}

// Shape inference checks C1.
LogicalResult LogSumExpOp::verify() { return verifyResultShape(*this); } // C2

LogicalResult MergeOp::verify() {
  Shape output = shapeOf(getLhs()), rows = shapeOf(getLhsLse());
  // C1
  if (output.empty() || failed(verifyCompatibleShape(output.drop_back(), rows)))
    return emitOpError() << "needs a log-sum-exp for each row of "
                         << toString(output) << ", not " << toString(rows);
  return success();
}

// Shape inference checks C1.
LogicalResult PagedOp::verify() {
  // C2
  if (getElementTypeOrSelf(getCache()) != getType().getElementType())
    return emitOpError("cannot change the cache's element type");
  return verifyResultShape(*this); // C3
}

void MaskOp::print(OpAsmPrinter &printer) {
  printer << ' ' << getInput();
  if (getAlignment())
    printer << " causal " << stringifyAlignment(*getAlignment());
  else if (isCausal())
    printer << " causal offset " << getRule();
  else
    printer << (isBoolean() ? " where " : " add ") << getRule();
  printer.printOptionalAttrDict((*this)->getAttrs(), {getAlignmentAttrName()});
  printer << " : " << getType();
  if (!isCausal())
    printer << ", " << getRule().getType();
}

/// Parses the type of the tensor that follows `where` or `add`.
static ParseResult parseRuleType(OpAsmParser &parser, bool isBoolean,
                                 Type &type) {
  RankedTensorType tensor;
  SMLoc loc = parser.getCurrentLocation();
  if (parser.parseComma() || parser.parseType(tensor))
    return failure();
  // C4
  if (isBoolean != tensor.getElementType().isInteger(1))
    return parser.emitError(loc, "'where' takes i1 and 'add' takes floats");
  type = tensor;
  return success();
}

ParseResult MaskOp::parse(OpAsmParser &parser, OperationState &state) {
  OpAsmParser::UnresolvedOperand input, rule;
  StringRef kind, corner;
  if (parser.parseOperand(input))
    return failure();
  if (parser.parseOptionalKeyword(&kind, {"causal", "where", "add"}))
    return parser.emitError(parser.getCurrentLocation(),
                            "expected 'causal', 'where' or 'add'");
  if (kind == "causal" && parser.parseOptionalKeyword(
                              &corner, {"top_left", "bottom_right", "offset"}))
    return parser.emitError(parser.getCurrentLocation(),
                            "expected 'top_left', 'bottom_right' or 'offset'");

  std::optional<Alignment> alignment = symbolizeAlignment(corner);
  Type scores, ruleType = parser.getBuilder().getIndexType();
  if ((!alignment && parser.parseOperand(rule)) ||
      parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColonType(scores) ||
      (kind != "causal" && parseRuleType(parser, kind == "where", ruleType)) ||
      parser.resolveOperand(input, scores, state.operands))
    return failure();
  state.addTypes(scores);
  if (!alignment)
    return parser.resolveOperand(rule, ruleType, state.operands);
  state.getOrAddProperties<Properties>().alignment =
      AlignmentAttr::get(parser.getContext(), *alignment);
  return success();
}
