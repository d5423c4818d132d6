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

//===----------------------------------------------------------------------===//
// Schedules
//===----------------------------------------------------------------------===//

def Attn_ScheduleAttr : AttrInterface<"ScheduleAttr"> {
  let cppNamespace = "::attn";
  let description = [{
    How one attention is cut into tiles. The rest of a schedule is known to its
    back end alone.
  }];
  let methods = [
    InterfaceMethod<"The value of `key_loop`", "::llvm::StringRef", "getLoopName">,
    InterfaceMethod<"The rows of a tile of scores", "unsigned", "getQueryTile">,
    InterfaceMethod<"The keys of a tile of scores", "unsigned", "getKeyTile">,
    InterfaceMethod<"Heads whose K and V fit in this many MiB are interleaved",
                    "unsigned", "getCacheMib">
  ];
}

def Attn_Count : DefaultValuedParameter<"unsigned", "0">;
def Attn_Switch : DefaultValuedParameter<"bool", "false">;

class Attn_Schedule<string name, string loopName>
    : AttrDef<Attn_Dialect, name # "Schedule", [Attn_ScheduleAttr]> {
  dag tiles = (ins "unsigned":$query_tile, "unsigned":$key_tile,
                   Attn_Count:$cache_mib);
  let mnemonic = !tolower(name) # "_schedule";
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration =
      "::llvm::StringRef getLoopName() const { return " # loopName # "; }";
}

def Attn_KeyLoop : I32EnumAttr<"KeyLoop", "a CPU's key loop", [
  // Queries lie along the vector lanes.
  I32EnumAttrCase<"Lanes", 0, "lanes">,
  // For few queries: the width lies along the vector lanes.
  I32EnumAttrCase<"Dots", 1, "dots">
]> {
  let cppNamespace = "::attn";
}

def Attn_CpuScheduleAttr : Attn_Schedule<"Cpu", "stringifyKeyLoop(getKeyLoop())"> {
  let summary = "the schedule of an attention on a CPU";
  let description = [{
    `key_loop` is `lanes` or `dots`, and `register_rows` the rows of a register
    tile. With `bf16_parts`, AMX multiplies f32 operands as three bf16 parts.
  }];
  let parameters = !con((ins EnumParameter<Attn_KeyLoop>:$key_loop), tiles,
                        (ins Attn_Count:$register_rows, Attn_Switch:$bf16_parts));
}

def Attn_MmaScheduleAttr : Attn_Schedule<"Mma", [{"mma"}]> {
  let summary = "the schedule of an attention on mma.sync, fed by cp.async";
  let description = [{
    | Field | Meaning |
    |---|---|
    | `warps` | warps of a block |
    | `stages` | tiles of K, and of V, in shared memory |
    | `tf32` | round f32 operands to tf32, for one product in place of three |
  }];
  let parameters = !con(tiles, (ins Attn_Count:$warps, Attn_Count:$stages,
                                    Attn_Switch:$tf32));
}

def Attn_WgmmaScheduleAttr : Attn_Schedule<"Wgmma", [{"wgmma"}]> {
  let summary = "the schedule of an attention on Hopper's wgmma, fed by TMA";
  let description = [{
    | Field | Meaning |
    |---|---|
    | `warps` | warps that compute, without the producer's |
    | `stages` | tiles of K, and of V, in shared memory |
    | `ping_pong` | warpgroups take turns on the tensor cores |
    | `overlap` | softmax runs beside the previous tile's product |
    | `persistent` | one block for each multiprocessor runs many tasks |
    | `fp8` | multiply operands that are stored in fp8 as they are, and round the weights to fp8 |
  }];
  let parameters = !con(tiles, (ins Attn_Count:$warps, Attn_Count:$stages,
                                    Attn_Switch:$ping_pong, Attn_Switch:$overlap,
                                    Attn_Switch:$persistent, Attn_Switch:$fp8));
}

def Attn_AnyScheduleAttr : AttrDef<Attn_Dialect, "AnySchedule"> {
  let mnemonic = "schedule";
  let summary = "any schedule, in the fields of --schedule";
  let description = [{
    `#attn.schedule<key_loop = mma, query_tile = 64, ...>` is read as the
    schedule of that key loop, without the fields of the others. All have these:

    | Field | Meaning |
    |---|---|
    | `query_tile`, `key_tile` | rows and keys of one tile of scores |
    | `cache_mib` | heads whose K and V fit in this many MiB are interleaved, longest tiles first; 0 runs head by head |
  }];
  let hasCustomAssemblyFormat = 1;
}

//===----------------------------------------------------------------------===//
// Targets
//===----------------------------------------------------------------------===//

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
