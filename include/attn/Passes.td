#ifndef ATTN_PASSES_TD
#define ATTN_PASSES_TD

include "mlir/Pass/PassBase.td"

//===----------------------------------------------------------------------===//
// From graph to tiles
//===----------------------------------------------------------------------===//

def SetTargetPass : Pass<"attn-set-target", "::mlir::ModuleOp"> {
  let summary = "Records the machine to compile for; without it, this one";
  let description = [{
    ```mlir
    // attn-opt --attn-set-target=target=sm_80
    // CHECK: module attributes {attn.target = #attn.target<{{.*}}sm_80
    module {}
    ```
  }];
  let options = [
    Option<"target", "target", "std::string", [{"cpu"}],
           "cpu, or an NVIDIA chip such as sm_80">,
    Option<"mcpu", "mcpu", "std::string", [{""}], "LLVM's name of the CPU">,
    Option<"mtriple", "mtriple", "std::string", [{""}], "The CPU's triple">
  ];
  let dependentDialects = ["::attn::AttnDialect"];
}

class GraphPass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = [
    "::attn::AttnDialect", "::mlir::affine::AffineDialect",
    "::mlir::bufferization::BufferizationDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect"
  ];
}

def CheckShapesPass : GraphPass<"attn-check-shapes"> {
  let summary = "Checks at run time the open sizes, and data used as indices";
  let description = [{
    Run it before attn-fuse: a fused kernel takes the sizes on trust.

    ```mlir
    // attn-opt --attn-check-shapes
    // CHECK: attn.require {{.*}} "attn.matmul: dimension 1 of argument 0 is {}, but
    !x = tensor<?x?xf32>
    func.func @product(%a: !x, %b: !x) -> !x {
      %c = attn.matmul %a, %b : (!x, !x) -> !x
      return %c : !x
    }
    ```
  }];
}

def RaisePass : GraphPass<"attn-raise"> {
  let summary = "Finds the graph ops in upstream linalg and in imported models";
  let description = [{
    Contractions become `attn.matmul` and normalised exponentials
    `attn.softmax`. The reshapes, transposes, slices and broadcasts
    between them move out of the way of `attn-fuse`.

    ```mlir
    // attn-opt --attn-raise
    // CHECK: attn.softmax
    !x = tensor<4x8xf32>
    func.func @softmax(%x: !x) -> !x {
      %0 = linalg.softmax dimension(1) ins(%x : !x) outs(%x : !x) -> !x
      return %0 : !x
    }
    ```
  }];
}

def FusePass : Pass<"attn-fuse", "::mlir::ModuleOp"> {
  let summary = "The pipeline that makes fused ops of attentions and products";
  let description = [{
    It runs `attn-expand-layers`, `attn-find-recurrences`, `attn-fuse-retention`,
    `attn-fuse-attention`, `attn-reduce-in-blocks`, `attn-fuse-reductions`,
    `attn-fuse-recurrences`, `attn-fuse-epilogues`, `attn-fuse-products` and
    `attn-fuse-loads`. A remark says what was fused, or why nothing was.

    ```mlir
    // attn-opt --attn-fuse
    // CHECK: attn.product
    // CHECK: attn.attention
    !x = tensor<64x64xf32>
    func.func @head(%x: !x, %w: !x) -> !x {
      %q = attn.linear %x, %w : (!x, !x) -> !x
      %dots = attn.matmul %q, %x transpose_rhs : (!x, !x) -> !x
      %weights = attn.softmax %dots : !x
      %out = attn.matmul %weights, %x : (!x, !x) -> !x
      return %out : !x
    }
    ```
  }];
  let options = [
    Option<"requireFusion", "require-fusion", "bool", "false",
           "Fail if a score matrix is left that is not a result">,
    Option<"attentions", "attentions", "bool", "true",
           "Run the passes before attn-fuse-recurrences">,
    Option<"products", "products", "bool", "true",
           "Run the passes from attn-fuse-recurrences on">
  ];
}

def ExpandLayersPass : GraphPass<"attn-expand-layers"> {
  let summary = "Rewrites layer ops as the ops that fusion matches";
  let description = [{
    ```mlir
    // attn-opt --attn-expand-layers
    // CHECK: attn.matmul
    !x = tensor<8x8xf32>
    func.func @project(%x: !x, %w: !x) -> !x {
      %0 = attn.linear %x, %w transposed : (!x, !x) -> !x
      return %0 : !x
    }
    ```
  }];
}

def FindRecurrencesPass : GraphPass<"attn-find-recurrences"> {
  let summary = "Turns (Q Kᵀ ⊙ D) V into attn.recurrence, if D is made of gates";
  let description = [{
    D must be causal, and the exponential of differences of an `attn.cumsum` or
    a ratio of an `attn.cumprod`.

    ```mlir
    // attn-opt --attn-find-recurrences
    // CHECK: attn.recurrence {{.*}} gate
    !x = tensor<64x64xf32>
    func.func @gated(%q: !x, %k: !x, %v: !x, %gate: !x) -> !x {
      %sums = attn.cumsum %gate along 0 : !x
      %kept = math.exp %sums : !x
      %early = arith.mulf %q, %kept : !x
      %late = arith.divf %k, %kept : !x
      %dots = attn.matmul %early, %late transpose_rhs : (!x, !x) -> !x
      %zeros = arith.constant dense<0.0> : !x
      %causal = attn.mask %zeros causal top_left : !x
      %visible = math.exp %causal : !x
      %weights = arith.mulf %dots, %visible : !x
      %out = attn.matmul %weights, %v : (!x, !x) -> !x
      return %out : !x
    }
    ```
  }];
}

def FuseRetentionPass : GraphPass<"attn-fuse-retention"> {
  let summary = "Turns (Q Kᵀ ⊙ D) V into a recurrence, if D is a causal decay";
  let description = [{
    ```mlir
    // attn-opt --attn-fuse-retention
    // CHECK: attn.linear_attention
    !x = tensor<64x64xf32>
    func.func @decayed(%q: !x, %k: !x, %v: !x, %gamma: f32) -> !x {
      %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !x
      %decayed = attn.decay %dots by %gamma causal top_left : !x, f32
      %out = attn.matmul %decayed, %v : (!x, !x) -> !x
      return %out : !x
    }
    ```
  }];
}

def FuseRecurrencesPass : GraphPass<"attn-fuse-recurrences"> {
  let summary = "Makes kernels of attn.recurrence and attn.causal_conv";
  let description = [{
    Transposes, scales and norms of a recurrence's operands become attributes of
    its kernel, and the ops that follow either op become its epilogue.

    ```mlir
    // attn-opt --attn-fuse-recurrences
    // CHECK: attn.linear_attention
    !x = tensor<64x64xf32>
    func.func @gated(%q: !x, %k: !x, %v: !x, %gate: !x) -> !x {
      %out, %state = attn.recurrence %q, %k, %v gate %gate
          : (!x, !x, !x, !x) -> (!x, !x)
      return %out : !x
    }
    ```
  }];
}

def FuseAttentionPass : GraphPass<"attn-fuse-attention"> {
  let summary = "Turns each product of weights and values into attn.attention";
  let description = [{
    The elementwise ops from Q Kᵀ on become the fused op's regions. Weights that
    are linear in several softmaxes get an op for each.

    ```mlir
    // attn-opt --attn-fuse-attention
    // CHECK-NOT: attn.matmul
    // CHECK: attn.attention {{.*}} mask {
    // CHECK: arith.cmpi sle
    !x = tensor<64x64xf32>
    func.func @causal(%q: !x, %k: !x, %v: !x) -> !x {
      %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !x
      %masked = attn.mask %dots causal top_left : !x
      %weights = attn.softmax %masked : !x
      %out = attn.matmul %weights, %v : (!x, !x) -> !x
      return %out : !x
    }
    ```
  }];
}

def ReduceInBlocksPass : GraphPass<"attn-reduce-in-blocks"> {
  let summary = "internal: reduces a fused softmax's weights, a few queries at a time";
}

def FuseReductionsPass : GraphPass<"attn-fuse-reductions"> {
  let summary = "Computes sums and maxima of rows of scores in attentions";
  let description = [{
    It takes the matrices that the passes before it have marked `attn.scores`.
    A reduction shares the kernel of the product with V, unless that needs it.

    ```mlir
    // attn-opt --attn-fuse-reductions
    // CHECK: attn.attention {{.*}} reduction max
    !x = tensor<64x64xf32>
    !rows = tensor<64xf32>
    func.func @highest(%q: !x, %k: !x, %low: !rows) -> !rows {
      %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !x
      %0 = linalg.reduce {arith.maximumf} ins(%dots : !x) outs(%low : !rows)
          dimensions = [1]
      return %0 : !rows
    }
    ```
  }];
}

def FuseEpiloguesPass : GraphPass<"attn-fuse-epilogues"> {
  let summary = "Moves gates, norms and views of an attention's result into it";
  let description = [{
    Unless the module is `attn.standalone`, an attention with a softmax takes an
    epilogue only if an `attn` op is in it.

    ```mlir
    // attn-opt --attn-fuse-epilogues
    // CHECK: attn.attention {{.*}} epilogue {
    // CHECK: attn.normalize
    !x = tensor<64x64xf32>
    func.func @gated(%q: !x, %k: !x, %v: !x, %gate: !x) -> !x {
      %empty = tensor.empty() : !x
      %rows = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) -> !x
      %normed = attn.group_norm %rows axes [1] : !x
      %out = arith.mulf %normed, %gate : !x
      return %out : !x
    }
    ```
  }];
}

def RequireFusionPass : Pass<"attn-require-fusion", "::mlir::ModuleOp"> {
  let summary = "internal: fails if a score matrix is left that is not a result";
}

def FuseProductsPass : GraphPass<"attn-fuse-products"> {
  let summary = "internal: makes an attn.product of each attn.matmul";
  let description = [{
    The pointwise ops, the rotation and the append to a cache that follow a
    matmul go with it, and products of one input become one. Run it once
    attentions have taken theirs.
  }];
}

def FuseLoadsPass : GraphPass<"attn-fuse-loads"> {
  let summary = "Computes operands inside kernels, where a copy would cost more";
  let description = [{
    An operand of an attention or a product gets a load region if it is made,
    element by element, from less data than it would take up, or is gathered or
    joined from a cache. A load region that the target's kernel cannot take
    becomes a `linalg.generic` again.

    ```mlir
    // attn-opt --attn-fuse-loads
    // CHECK: attn.placeholder
    // CHECK: load_key {
    // CHECK: arith.sitofp
    !x = tensor<64x64xf32>
    func.func @bytes(%q: !x, %stored: tensor<64x64xi8>, %v: !x) -> !x {
      %k = arith.sitofp %stored : tensor<64x64xi8> to !x
      %empty = tensor.empty() : !x
      %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) -> !x
      return %out : !x
    }
    ```
  }];
}

def PlaceStopsPass : GraphPass<"attn-place-stops"> {
  let summary = "internal: moves each attn.stop_gradient out of the way of fusion";
  let options = [
    Option<"erase", "erase", "bool", "false",
           "Erase them, since nothing will be differentiated">
  ];
}

def DifferentiatePass : GraphPass<"attn-differentiate"> {
  let summary = "Replaces each public function by a forward and a backward one";
  let description = [{
    `@f_forward` gives the results of `@f`, and then the other tensors that are
    saved. `@f_backward` takes the arguments of `@f`, the outputs that are marked
    `attn.saved` and the results' cotangents, and gives the gradients. With
    `part=joint`, `@f` takes the cotangents and gives the gradients itself.

    ```mlir
    // attn-opt --attn-differentiate=wrt=w
    // CHECK: func @project_forward
    // CHECK: func @project_backward({{.*}} {attn.name = "d_w"})
    // CHECK: attn.matmul
    !x = tensor<8x8xf32>
    func.func @project(%x: !x, %w: !x {attn.name = "w"}) -> !x {
      %y = attn.matmul %x, %w : (!x, !x) -> !x
      return %y : !x
    }
    ```
  }];
  let options = [
    Option<"part", "part", "std::string", [{"both"}],
           "What to make: both, forward, backward, joint, or marked for both passes of the functions with attn.gradient">,
    ListOption<"wrt", "wrt", "std::string",
               "The arguments that get gradients, if not all floats">,
    ListOption<"of", "of", "std::string",
               "The results that have cotangents, if not all floats">
  ];
}

def LowerGraphPass : GraphPass<"attn-lower-graph"> {
  let summary = "Lowers graph ops and elementwise ops on tensors to linalg";
  let description = [{
    ```mlir
    // attn-opt --attn-lower-graph
    // CHECK: linalg.generic
    // CHECK: arith.mulf
    !x = tensor<?x?xf32>
    func.func @scale(%x: !x) -> !x {
      %0 = attn.scale %x by 0.5 : !x
      return %0 : !x
    }
    ```
  }];
}

def FuseElementwisePass : GraphPass<"attn-fuse-elementwise"> {
  let summary = "internal: computes elementwise ops inside the ops that read them";
}

def LowerReferencePass : GraphPass<"attn-lower-reference"> {
  let summary = "Rewrites graphs and fused ops as plain graphs in f64";
  let description = [{
    ```mlir
    // attn-opt --attn-lower-reference
    // CHECK: attn.softmax {{.*}} : tensor<?x?xf64>
    !x = tensor<?x?xf16>
    func.func @softmax(%x: !x) -> !x {
      %0 = attn.softmax %x : !x
      return %0 : !x
    }
    ```
  }];
}

def TilePass : GraphPass<"attn-tile"> {
  let summary = "Cuts each attn.attention into tasks of one attn.partial";
  let description = [{
    A remark on each masked attention says which tiles are skipped, or why none
    can be.

    ```mlir
    // attn-opt --attn-tile=schedule=query_tile=48
    // CHECK: scf.forall
    // CHECK: attn.partial {{.*}} query_tile = 48
    !x = tensor<512x64xf32>
    func.func @plain(%q: !x, %k: !x, %v: !x) -> !x {
      %empty = tensor.empty() : !x
      %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) -> !x
      return %out : !x
    }
    ```
  }];
  let options = [
    Option<"schedule", "schedule", "std::string", [{""}],
           "Fields that override the schedule, such as query_tile=64">
  ];
}

def DetachPass : Pass<"attn-detach", "::mlir::ModuleOp"> {
  let summary = "internal: turns checks into cf.assert, and drops the target";
  let dependentDialects = ["::mlir::cf::ControlFlowDialect"];
}

//===----------------------------------------------------------------------===//
// The CPU back end (internal)
//===----------------------------------------------------------------------===//

def PackWeightsPass : Pass<"attn-pack-weights", "::mlir::ModuleOp"> {
  let summary = "internal: lays constant weights out as CPU kernels read them";
}

def PlanWorkspacePass : Pass<"attn-plan-workspace", "::mlir::ModuleOp"> {
  let summary = "internal: makes a function's temporaries parts of one buffer";
  let description = [{
    Temporaries whose lifetimes do not overlap share their memory.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def LowerCpuPass : Pass<"attn-lower-cpu", "::mlir::ModuleOp"> {
  let summary = "internal: lowers attn.partial and attn.product to vector loops";
}

//===----------------------------------------------------------------------===//
// The NVIDIA back end (internal)
//===----------------------------------------------------------------------===//

def AlignOperandsPass : Pass<"attn-align-operands", "::mlir::ModuleOp"> {
  let summary = "internal: gives each attention operands whose rows are dense and aligned";
  let description = [{
    An operand that is so already, as nearly all are, is used in place. Any
    other goes through a copy; which it is, is decided at each call.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect"
  ];
}

def PrivatizeSumsPass : Pass<"attn-privatize-sums", "::mlir::ModuleOp"> {
  let summary = "internal: gives each warp of a backward pass its own elements to add to";
  let description = [{
    Each `attn.accumulate` gets an f32 buffer with an element for each query,
    key or pair, or a table for each 16 queries. Loops after the op add those up
    in a fixed order, so the gradient of a capture needs no atomics.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect"
  ];
}

def SpreadRowSumsPass : Pass<"attn-spread-row-sums", "::mlir::ModuleOp"> {
  let summary = "internal: shares each row of an f32 sum among neighbouring threads";
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::memref::MemRefDialect",
    "::mlir::NVVM::NVVMDialect", "::mlir::scf::SCFDialect"
  ];
}

def LowerNVGPUPass : Pass<"attn-lower-nvgpu", "::mlir::ModuleOp"> {
  let summary = "internal: turns parallel loops into kernels, and attn.partial into nvvm";
  let dependentDialects = [
    "::attn::AttnDialect", "::mlir::arith::ArithDialect",
    "::mlir::gpu::GPUDialect", "::mlir::LLVM::LLVMDialect",
    "::mlir::math::MathDialect", "::mlir::memref::MemRefDialect",
    "::mlir::NVVM::NVVMDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"
  ];
}

def ExpandNVGPUPass : Pass<"attn-expand-nvgpu", "::mlir::ModuleOp"> {
  let summary = "internal: expands wgmma, and math that would need libdevice, in kernels";
  let dependentDialects = [
    "::mlir::affine::AffineDialect", "::mlir::arith::ArithDialect",
    "::mlir::LLVM::LLVMDialect", "::mlir::math::MathDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"
  ];
}

def EmbedPtxPass : Pass<"attn-embed-ptx", "::mlir::ModuleOp"> {
  let summary = "internal: replaces the kernels by their PTX, and launches by runtime calls";
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect"
  ];
}

//===----------------------------------------------------------------------===//
// Host code (internal)
//===----------------------------------------------------------------------===//

def ConvertForeignPass : Pass<"attn-convert-foreign", "::mlir::ModuleOp"> {
  let summary = "internal: rewrites TOSA, and what other compilers leave, as linalg";
}

def SelectEntriesPass : Pass<"attn-select-entries", "::mlir::ModuleOp"> {
  let summary = "internal: keeps the functions to compile, with their calls inlined";
  let description = [{
    Refuses, with a located error, any op or type that the later passes cannot
    compile. Marks the module `attn.standalone`, which lets those passes change
    every op in it.
  }];
  let options = [
    Option<"entry", "entry", "std::string", [{""}],
           "The one function to keep, rather than every public one">
  ];
}

def BufferizePass : Pass<"attn-bufferize", "::mlir::ModuleOp"> {
  let summary = "internal: moves each public function from tensors to the caller's buffers";
  let description = [{
    Arguments become memrefs with dynamic strides, and results become further
    arguments that are written in place. The checks of the inputs and the
    results' sizes move to a function of their own, named by `attn.shapes`.
  }];
  let dependentDialects = [
    "::attn::AttnDialect", "::mlir::affine::AffineDialect",
    "::mlir::arith::ArithDialect", "::mlir::bufferization::BufferizationDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::memref::MemRefDialect",
    "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"
  ];
}

def DistributePass : Pass<"attn-distribute", "::mlir::ModuleOp"> {
  let summary = "internal: turns linalg ops on buffers into one-dimensional parallel loops";
  let description = [{
    Afterwards every access to a buffer's data is inside an `scf.forall`.
  }];
  let options = [
    Option<"vectorize", "vectorize", "bool", "false",
           "Use the target's vectors, and take each row through several ops">
  ];
  let dependentDialects = [
    "::attn::AttnDialect",
    "::mlir::math::MathDialect", "::mlir::vector::VectorDialect",
    "::mlir::affine::AffineDialect", "::mlir::arith::ArithDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect"
  ];
}

def FreeBuffersPass : Pass<"attn-free-buffers", "::mlir::ModuleOp"> {
  let summary = "internal: frees each temporary of host code after its last use";
}

def OutlineTasksPass : Pass<"attn-outline-tasks", "::mlir::ModuleOp"> {
  let summary = "internal: hands each parallel loop to the runtime, as a task function";
  let description = [{
    A `memref.alloc` inside a loop becomes scratch memory of the worker, so its
    size must not depend on the task.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect"
  ];
}

def LowerHostPass : Pass<"attn-lower-host", "::mlir::ModuleOp"> {
  let summary = "internal: turns host code's checks and allocations into runtime calls";
  let dependentDialects = [
    "::attn::AttnDialect", "::mlir::arith::ArithDialect",
    "::mlir::LLVM::LLVMDialect", "::mlir::scf::SCFDialect"
  ];
}

def WrapABIPass : Pass<"attn-wrap-abi", "::mlir::ModuleOp"> {
  let summary = "internal: gives each kernel its C entry points, which check descriptors";
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
    "::mlir::scf::SCFDialect"
  ];
}

def ExpandForLLVMPass : Pass<"attn-expand-for-llvm", "::mlir::ModuleOp"> {
  let summary = "internal: expands views, and ops that the CPU has no instruction for";
  let dependentDialects = [
    "::mlir::affine::AffineDialect", "::mlir::arith::ArithDialect",
    "::mlir::LLVM::LLVMDialect", "::mlir::math::MathDialect",
    "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"
  ];
}

#endif // ATTN_PASSES_TD
