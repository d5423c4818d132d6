// The attn dialect. Spec.md defines its ops; Rationale.md says why.

#ifndef ATTN_DIALECT_ATTNDIALECT_H
#define ATTN_DIALECT_ATTNDIALECT_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace attn {

/// One dimension of a tensor. A negative `dimension` counts from the end.
struct Extent {
  Extent(mlir::Value tensor, int64_t dimension)
      : tensor(tensor),
        dimension(dimension < 0 ? dimension + type().getRank() : dimension) {}

  mlir::ShapedType type() const {
    return llvm::cast<mlir::ShapedType>(tensor.getType());
  }
  int64_t staticSize() const { return type().getDimSize(dimension); }

  mlir::Value tensor;
  int64_t dimension;
};

} // namespace attn

#include "dialect/AttnAttrInterfaces.h.inc"
#include "dialect/AttnDialect.h.inc"
#include "dialect/AttnEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialect/AttnAttributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/AttnTypes.h.inc"
#define GET_OP_CLASSES
#include "dialect/AttnOps.h.inc"

#endif // ATTN_DIALECT_ATTNDIALECT_H
