#include "dialect/AttnDialect.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace attn;

/// A value, or a number that has no type of its own, so that `: type` can
/// follow it.
static ParseResult
parseFactor(OpAsmParser &parser,
            std::optional<OpAsmParser::UnresolvedOperand> &factor,
            FloatAttr &constant) {
  OpAsmParser::UnresolvedOperand operand;
  if (auto parsed = parser.parseOptionalOperand(operand); parsed.has_value()) {
    factor = operand;
    return *parsed;
  }
  double number = 0;
  if (parser.parseFloat(number))
    return failure();
  constant = parser.getBuilder().getF64FloatAttr(number);
  return success();
}

static void printFactor(OpAsmPrinter &printer, Operation *, Value factor,
                        FloatAttr constant) {
  if (factor)
    printer << factor;
  else
    printer.printFloat(constant.getValue());
}

#include "dialect/AttnDialect.cpp.inc"
#include "dialect/AttnEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dialect/AttnAttributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/AttnTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/AttnOps.cpp.inc"

void AttnDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialect/AttnAttributes.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialect/AttnTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialect/AttnOps.cpp.inc"
      >();
}
