#ifndef ATTN_ATTRIBUTES_TD
#define ATTN_ATTRIBUTES_TD

include "dialect/AttnBase.td"
include "mlir/IR/EnumAttr.td"

def Attn_Alignment : I32EnumAttr<"Alignment", "corner of a causal mask", [
  I32EnumAttrCase<"TopLeft", 0, "top_left">,
  I32EnumAttrCase<"BottomRight", 1, "bottom_right">
]> {
  let cppNamespace = "::attn";
}

def Attn_RowReduction : I32EnumAttr<"RowReduction", "how a row is reduced", [
  I32EnumAttrCase<"Sum", 0, "sum">,
  I32EnumAttrCase<"Max", 1, "max">
]> {
  let cppNamespace = "::attn";
}

def Attn_Pairing : I32EnumAttr<"Pairing", "which channels rotate together", [
  I32EnumAttrCase<"Interleaved", 0, "interleaved">,
  I32EnumAttrCase<"HalfSplit", 1, "half_split">
]> {
  let cppNamespace = "::attn";
}

def Attn_KeyLoop : I32EnumAttr<"KeyLoop", "the emitter of a key loop", [
  // CPU: queries lie along the vector lanes.
  I32EnumAttrCase<"Lanes", 0, "lanes">,
  // CPU, few queries: the width lies along the vector lanes.
  I32EnumAttrCase<"Dots", 1, "dots">,
  // NVIDIA: mma.sync fed by cp.async.
  I32EnumAttrCase<"Mma", 2, "mma">,
  // Hopper: wgmma fed by TMA.
  I32EnumAttrCase<"Wgmma", 3, "wgmma">
]> {
  let cppNamespace = "::attn";
}

class Attn_Count<int default> : DefaultValuedParameter<"unsigned", !cast<string>(default)>;
def Attn_Switch : DefaultValuedParameter<"bool", "false">;

def Attn_ScheduleAttr : AttrDef<Attn_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "how one attention is cut into tiles and run";
  let description = [{
    | Field | Meaning |
    |---|---|
    | `key_loop` | which emitter writes the key loop |
    | `query_tile`, `key_tile` | rows and keys of one tile of scores |
    | `cache_mib` | heads whose K and V fit in this many MiB are interleaved, longest tiles first; 0 runs head by head |
    | `register_rows` | CPU: rows of a register tile |
    | `warps` | GPU: warps that compute, without the producer's |
    | `stages` | GPU: tiles of K, and of V, in shared memory |
    | `tf32` | GPU: round f32 operands to tf32, for one product in place of three |
    | `ping_pong` | Hopper: warpgroups take turns on the tensor cores |
    | `overlap` | Hopper: softmax runs beside the previous tile's product |
    | `persistent` | Hopper: one block for each multiprocessor runs many tasks |
  }];
  let parameters = (ins
    EnumParameter<Attn_KeyLoop>:$key_loop,
    "unsigned":$query_tile,
    "unsigned":$key_tile,
    Attn_Count<0>:$cache_mib,
    Attn_Count<0>:$register_rows,
    Attn_Count<0>:$warps,
    Attn_Count<0>:$stages,
    Attn_Switch:$tf32,
    Attn_Switch:$ping_pong,
    Attn_Switch:$overlap,
    Attn_Switch:$persistent
  );
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Attn_TargetAttr : AttrDef<Attn_Dialect, "Target"> {
  let mnemonic = "target";
  let summary = "the machine that a module is compiled for";
  let description = [{
    Stands on a module as `attn.target`. `triple`, `cpu` and `features` are
    LLVM's and describe the host. `gpu` is empty, or a chip such as `sm_90a`.
  }];
  let parameters = (ins
    StringRefParameter<>:$triple,
    StringRefParameter<>:$cpu,
    StringRefParameter<"", [{""}]>:$features,
    StringRefParameter<"", [{""}]>:$gpu
  );
  let assemblyFormat = "`<` struct(params) `>`";
}

#endif // ATTN_ATTRIBUTES_TD
