// What the code of a weight comes to in one part of its matrix.

#ifndef ATTN_FUSION_GATES_TRIANGLE_H
#define ATTN_FUSION_GATES_TRIANGLE_H

#include "lib/Fusion/Gates/WeightCode.h"
#include "lib/Fusion/Spans.h"
#include "lib/Sizes/FunctionSizes.h"

namespace attn {

/// A condition that does not compare the two tokens, and its value.
using Assumption = std::pair<mlir::Value, bool>;

/// Decides the comparisons of query and key, and so the masks made of them.
class Triangle {
public:
  /// The keys before the query, the query's own, and those after it.
  enum Part : uint8_t { Past, Present, Future };

  Triangle(WeightCode &code, FunctionSizes &sizes, Part part,
           llvm::ArrayRef<Assumption> assumptions);

  Span spanOf(mlir::Value scalar);
  /// `scalar` without conversions, and without the choices and clamps that are
  /// decided.
  mlir::Value resolve(mlir::Value scalar);

private:
  std::optional<Size> readPosition(mlir::Value scalar);
  std::optional<bool> comparePositions(mlir::Operation *op);
  std::optional<Span> spanOfAge(mlir::Operation *op);

  WeightCode &code;
  FunctionSizes &sizes;
  Part part;
  llvm::DenseMap<mlir::Value, Span> spans;
};

} // namespace attn

#endif // ATTN_FUSION_GATES_TRIANGLE_H
