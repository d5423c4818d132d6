#ifndef ATTN_BASE_TD
#define ATTN_BASE_TD

include "dialect/Interfaces.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::attn";
  let summary = "Attention as a plain graph, as one fused op, and as tiles";
  let description = [{
    This page is generated from the ops' definitions in `dialect/`.
    [The specification](../../dialect/Spec.md) gives their meaning and their
    constraints, and covers the internal ops too.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::tensor::TensorDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Attn_Op<string mnemonic, list<Trait> traits = []>
    : Op<Attn_Dialect, mnemonic, traits>;

def Attn_TableType : TypeDef<Attn_Dialect, "Table"> {
  let mnemonic = "table";
  let summary = "a captured tensor, as a scalar region sees it";
  let description = [{
    The type stays the same when the capture is bufferized. `attn.read` is its
    only user.
  }];
  let parameters = (ins "unsigned":$rank, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $rank `,` $elementType `>`";
}

#endif // ATTN_BASE_TD
