// What passes ask of an op, so that none of them keeps a list of ops.

#ifndef ATTN_INTERFACES_TD
#define ATTN_INTERFACES_TD

include "mlir/IR/OpBase.td"

class Attn_Interface<string name> : OpInterface<name> {
  let cppNamespace = "::attn";
}

def Attn_ShapeRule : Attn_Interface<"ShapeRule"> {
  let description = [{
    The one statement of an op's constraints on sizes, and of its results'
    sizes. The verifier, type inference, `tensor.dim` and the checks at run time
    all follow from it.
  }];
  let methods = [
    InterfaceMethod<"Emits an error if the types break the rule. It must not look at the results.",
      "::llvm::LogicalResult", "stateShapes", (ins "::attn::ShapeFacts &":$facts)>
  ];
  let verify = "return ::attn::verifyShapeRule($_op);";
}

def Attn_Pointwise : Attn_Interface<"Pointwise"> {
  let description = [{
    An op whose result has the type of its first operand, and is scalar code on
    one element of each operand. That code is inlined into fused kernels, and is
    the op's plain lowering.
  }];
  let methods = [
    InterfaceMethod<"One element of the result.",
      "::mlir::Value", "computeElement", (ins "const ::attn::ElementInputs &":$inputs)>,
    InterfaceMethod<"Whether `computeElement` is to be given the element's coordinates.",
      "bool", "needsCoordinates", (ins), "", "return false;">,
    InterfaceMethod<"Whether the op drops some elements of its input, whatever they hold.",
      "bool", "hidesElements", (ins), "", "return false;">,
    InterfaceMethod<"The number of the result's last dimensions that come after the operand's.",
      "int64_t", "getSkippedDimensions", (ins "unsigned":$operand), "", "return 0;">
  ];
}

def Attn_Decomposable : Attn_Interface<"Decomposable"> {
  let description = [{
    An op that simpler ones can spell. In f64 that spelling is the reference, so
    it is deliberately plain.
  }];
  let methods = [
    InterfaceMethod<"Gives the op's results, computed by other ops. `b` stands after the op.",
      "::llvm::SmallVector<::mlir::Value>", "decompose", (ins "::mlir::ImplicitLocOpBuilder &":$b)>,
    InterfaceMethod<"Whether the op is decomposed before fusion. It may then not ask its results' sizes.",
      "bool", "isShorthand", (ins), "", "return false;">
  ];
}

def Attn_Decaying : Attn_Interface<"Decaying"> {
  let description = "An op with a γ, which must lie in (0, 1].";
  let methods = [InterfaceMethod<"A scalar or a tensor.", "::mlir::Value", "getGamma">];
  let verify = "return ::attn::verifyConstantGamma($_op);";
}

def Attn_ScoreRegions : Attn_Interface<"ScoreRegions"> {
  let description = "A fused or tiled op, whose variants are regions of scalar code.";
  let methods = [
    InterfaceMethod<"What each such region takes and yields.",
      "::llvm::SmallVector<::attn::ScalarRegion>", "getScalarRegions">
  ];
  let verify = "return ::attn::verifyScoreRegions($_op);";
  let verifyWithRegions = 1;
}

def Attn_LoadRegions : Attn_Interface<"LoadRegions"> {
  let description = [{
    A fused or tiled op that can compute its matrices as it loads them. Load
    region i takes the coordinates of one element of operand i and then the
    captures, and yields that element as an f32. The operand gives only the sizes
    and the type that the kernel may round to: it is an `attn.placeholder`.
  }];
  let methods = [
    InterfaceMethod<"How many of the first operands are such matrices.",
      "unsigned", "countMatrices">,
    InterfaceMethod<"None, or one for each matrix. That of a stored one is empty.",
      "::llvm::MutableArrayRef<::mlir::Region>", "getLoadRegions">,
    InterfaceMethod<"What those regions take after the coordinates.",
      "::mlir::MutableOperandRange", "getCapturesMutable">
  ];
  let extraSharedClassDeclaration = [{
    /// Null if the operand is read from memory.
    ::mlir::Region *getLoad(unsigned operand) {
      ::llvm::MutableArrayRef<::mlir::Region> all = $_op.getLoadRegions();
      return operand < all.size() && !all[operand].empty() ? &all[operand] : nullptr;
    }
    bool hasLoads() {
      return ::llvm::any_of($_op.getLoadRegions(),
                            [](::mlir::Region &region) { return !region.empty(); });
    }
  }];
}

#endif // ATTN_INTERFACES_TD
