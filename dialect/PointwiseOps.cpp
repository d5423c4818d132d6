// The graph ops that act on each score alone. The labels are Spec.md's.

#include "dialect/Pointwise.h"
#include "dialect/Shapes.h"
#include "dialect/Verify.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

//===----------------------------------------------------------------------===//
// attn.scale
//===----------------------------------------------------------------------===//

LogicalResult ScaleOp::verify() {
  // C1
  if ((getFactor() != nullptr) == getConstant().has_value())
    return emitOpError("needs either a constant or a factor");
  return success();
}

LogicalResult ScaleOp::stateShapes(ShapeFacts &facts) {
  return facts.give(formulasOf(getInput()));
}

Value ScaleOp::computeElement(const ElementInputs &inputs) {
  // In 16 bits the constant itself would be rounded.
  Expr wide = inputs.getWideInput();
  Expr factor = getFactor() ? inputs.operands[1].to(wide.type())
                            : wide.like(getConstant()->convertToDouble());
  return (wide * factor).to(getType().getElementType());
}

//===----------------------------------------------------------------------===//
// attn.softcap
//===----------------------------------------------------------------------===//

LogicalResult SoftcapOp::verify() {
  // C1
  if (double cap = getCap().convertToDouble(); !(cap >= 1e-20 && cap <= 1e20))
    return emitOpError() << "needs a cap from 1e-20 to 1e20, not " << cap;
  return success();
}

LogicalResult SoftcapOp::stateShapes(ShapeFacts &facts) {
  return facts.give(formulasOf(getInput()));
}

Value SoftcapOp::computeElement(const ElementInputs &inputs) {
  double cap = getCap().convertToDouble();
  Expr ratio = inputs.getWideInput() * (1 / cap);
  Builder &b = ratio.builder();
  Expr squashed(b, math::TanhOp::create(b, ratio.value()));
  return (squashed * cap).to(getType().getElementType());
}

//===----------------------------------------------------------------------===//
// attn.mask
//===----------------------------------------------------------------------===//

LogicalResult MaskOp::verify() {
  // C1
  if ((getRule() != nullptr) == getAlignment().has_value())
    return emitOpError("needs either an alignment or an operand");
  return success();
}

LogicalResult MaskOp::stateShapes(ShapeFacts &facts) {
  Shape scores = shapeOf(getInput());
  // C2
  if (isCausal() && scores.size() < 2)
    return emitOpError() << "needs queries and keys to be causal, not "
                         << toString(scores);
  // C3
  if (!isCausal() && !facts.broadcasts(getRule(), getInput()))
    return emitOpError() << "cannot broadcast " << toString(shapeOf(getRule()))
                         << " to the scores' " << toString(scores);
  return facts.give(formulasOf(getInput()));
}

Value MaskOp::computeElement(const ElementInputs &inputs) {
  Expr score = inputs.operands[0];
  if (getAlignment() == Alignment::TopLeft)
    return select(inputs.getKey() <= inputs.getQuery(), score, -INFINITY);
  Expr rule = getRule() ? inputs.operands[1]
                        : inputs.countKeysBeforeQueries(getInput());
  if (isCausal())
    return select(inputs.getKey() - inputs.getQuery() <= rule, score,
                  -INFINITY);
  if (isBoolean())
    return select(rule, score, -INFINITY);
  Expr visible = isNotMinusInfinity(rule);
  return select(visible, score + rule.to(score.type()), -INFINITY);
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

} // namespace attn
