#ifndef ATTN_PASSES_TD
#define ATTN_PASSES_TD

include "mlir/Pass/PassBase.td"

//===----------------------------------------------------------------------===//
// From graph to tiles
//===----------------------------------------------------------------------===//

def SetTargetPass : Pass<"attn-set-target", "::mlir::ModuleOp"> {
  let summary = "Records the machine to compile for; without it, this one";
  let options = [
    Option<"target", "target", "std::string", [{"cpu"}],
           "cpu, or an NVIDIA chip such as sm_80">,
    Option<"mcpu", "mcpu", "std::string", [{""}], "LLVM's name of the CPU">,
    Option<"mtriple", "mtriple", "std::string", [{""}], "The CPU's triple">
  ];
  let dependentDialects = ["::attn::AttnDialect"];
}

//===----------------------------------------------------------------------===//
// The CPU back end (internal)
//===----------------------------------------------------------------------===//

//===----------------------------------------------------------------------===//
// The NVIDIA back end (internal)
//===----------------------------------------------------------------------===//

//===----------------------------------------------------------------------===//
// Host code (internal)
//===----------------------------------------------------------------------===//

#endif // ATTN_PASSES_TD
