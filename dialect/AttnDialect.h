// The attn dialect. Spec.md defines its ops; Rationale.md says why.

#ifndef ATTN_DIALECT_ATTNDIALECT_H
#define ATTN_DIALECT_ATTNDIALECT_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/OwningOpRef.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace attn {

/// The ABI refuses a dimension above this, so coordinates fit in 32 bits with
/// room for sums of a few.
constexpr int64_t kMaxSize = int64_t{1} << 29;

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

/// What a region of scalar code takes, in this order, and what it yields.
struct ScalarRegion {
  mlir::Region *region;
  /// What messages call it.
  llvm::StringRef name;
  /// The number of f32s, such as a score.
  unsigned floats = 0;
  /// The number of coordinates, and their type if that is not index.
  unsigned rank = 0;
  mlir::Type coordinate;
  mlir::ValueRange captures;
  /// If empty, one f32.
  llvm::SmallVector<mlir::Type, 2> results;
  /// Whether it is a row's epilogue, which may hold an attn.normalize.
  bool mayNormalize = false;
};

// For the code that TableGen writes; see Pointwise.h and Shapes.h.
struct ElementInputs;
class ShapeFacts;
mlir::LogicalResult verifyConstantGamma(mlir::Operation *op);
mlir::LogicalResult verifyScoreRegions(mlir::Operation *op);
mlir::LogicalResult verifyShapeRule(mlir::Operation *op);
mlir::LogicalResult reifyByRule(mlir::Operation *op, mlir::OpBuilder &builder,
                                mlir::ReifiedRankedShapedTypeDims &shapes);
mlir::LogicalResult
inferByRule(mlir::OwningOpRef<mlir::Operation *> draft,
            llvm::SmallVectorImpl<mlir::ShapedTypeComponents> &shapes);

} // namespace attn

#include "dialect/AttnAttrInterfaces.h.inc"
#include "dialect/AttnDialect.h.inc"
#include "dialect/AttnEnums.h.inc"
#include "dialect/Interfaces.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialect/AttnAttributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/AttnTypes.h.inc"
#define GET_OP_CLASSES
#include "dialect/AttnOps.h.inc"

#endif // ATTN_DIALECT_ATTNDIALECT_H
