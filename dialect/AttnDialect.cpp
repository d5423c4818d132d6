#include "dialect/AttnDialect.h"

#include "dialect/CumulativeOps.h"
#include "dialect/GradientOps.h"
#include "dialect/HopperOps.h"
#include "dialect/ProductOps.h"
#include "dialect/QuantizedOps.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/StoredOps.h"
#include "mlir/Bytecode/BytecodeImplementation.h"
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

#include "dialect/AttnAttrInterfaces.cpp.inc"
#include "dialect/AttnDialect.cpp.inc"
#include "dialect/AttnEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dialect/AttnAttributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/AttnTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/AttnOps.cpp.inc"

namespace {

/// Bytecode stores an op's attributes by position. So a change to those of a
/// graph op or a fused op raises this number, and that op then reads the old
/// form too.
constexpr uint64_t kBytecodeVersion = 3;

struct Bytecode : BytecodeDialectInterface {
  explicit Bytecode(Dialect *dialect) : BytecodeDialectInterface(dialect) {}

  struct Version : DialectVersion {
    uint64_t number = 0;
  };

  void writeVersion(DialectBytecodeWriter &writer) const override {
    writer.writeVarInt(kBytecodeVersion);
  }

  std::unique_ptr<DialectVersion>
  readVersion(DialectBytecodeReader &reader) const override {
    auto version = std::make_unique<Version>();
    if (failed(reader.readVarInt(version->number)))
      return nullptr;
    if (version->number <= kBytecodeVersion)
      return version;
    reader.emitError("this bytecode is from a later attnc: it has version ")
        << version->number << " of the dialect, and this one reads up to "
        << kBytecodeVersion;
    return nullptr;
  }

  LogicalResult upgradeFromVersion(Operation *root,
                                   const DialectVersion &) const override {
    return upgradeStoredOps(root);
  }
};

} // namespace

void AttnDialect::initialize() {
  addInterfaces<Bytecode>();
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
