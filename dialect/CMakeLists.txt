set(LLVM_TARGET_DEFINITIONS AttnOps.td)
mlir_tablegen(AttnDialect.h.inc -gen-dialect-decls -dialect=attn)
mlir_tablegen(AttnDialect.cpp.inc -gen-dialect-defs -dialect=attn)
mlir_tablegen(AttnTypes.h.inc -gen-typedef-decls -typedefs-dialect=attn)
mlir_tablegen(AttnTypes.cpp.inc -gen-typedef-defs -typedefs-dialect=attn)
# Ops that few files use are declared apart, in FamilyOps.h, so that a change to
# one of them does not rebuild the precompiled header.
set(Cumulative cumprod cumsum)
set(Product product rotate)
set(Recurrence causal_conv chunks convolve linear_attention recurrence)
set(Gradient accumulate attention_backward dropout partial_backward stop_gradient)
set(Quantized dequantize quantize)
set(Hopper wgmma wgmma_wait)
set(Stored retention)
set(apart)
foreach(family Cumulative Product Recurrence Gradient Quantized Hopper Stored)
  list(JOIN ${family} "|" names)
  list(APPEND apart ${names})
  mlir_tablegen(${family}Ops.h.inc -gen-op-decls "-op-include-regex='^attn.(${names})$$'")
endforeach()
list(JOIN apart "|" names)
mlir_tablegen(AttnOps.h.inc -gen-op-decls "-op-exclude-regex='^attn.(${names})$$'")
mlir_tablegen(AttnOps.cpp.inc -gen-op-defs)
set(LLVM_TARGET_DEFINITIONS AttnAttributes.td)
mlir_tablegen(AttnEnums.h.inc -gen-enum-decls)
mlir_tablegen(AttnEnums.cpp.inc -gen-enum-defs)
mlir_tablegen(AttnAttrInterfaces.h.inc -gen-attr-interface-decls)
mlir_tablegen(AttnAttrInterfaces.cpp.inc -gen-attr-interface-defs)
mlir_tablegen(AttnAttributes.h.inc -gen-attrdef-decls -attrdefs-dialect=attn)
mlir_tablegen(AttnAttributes.cpp.inc -gen-attrdef-defs -attrdefs-dialect=attn)
set(LLVM_TARGET_DEFINITIONS Interfaces.td)
mlir_tablegen(Interfaces.h.inc -gen-op-interface-decls)
mlir_tablegen(Interfaces.cpp.inc -gen-op-interface-defs)
set(LLVM_TARGET_DEFINITIONS Differentiable.td)
mlir_tablegen(Differentiable.h.inc -gen-op-interface-decls)
mlir_tablegen(Differentiable.cpp.inc -gen-op-interface-defs)
add_public_tablegen_target(AttnDialectIncGen)

add_attn_library(AttnDialect
  AppendOp.cpp
  AttnDialect.cpp
  Canonicalize.cpp
  ChunkOps.cpp
  DropoutOp.cpp
  CumulativeOps.cpp
  Expr.cpp
  FusedOps.cpp
  GradientOps.cpp
  GraphOps.cpp
  Interfaces.cpp
  LayerOps.cpp
  Loads.cpp
  MapTensors.cpp
  NumberFormat.cpp
  Pointwise.cpp
  PointwiseOps.cpp
  ProductOps.cpp
  Quantization.cpp
  QuantizedOps.cpp
  RecurrenceOps.cpp
  RetentionOps.cpp
  Schedules.cpp
  ScoreRegions.cpp
  Shapes.cpp
  SizeChecks.cpp
  StopGradientOp.cpp
  StoredOps.cpp
  Tensors.cpp
  TiledOps.cpp
  TokenLoop.cpp
  Verify.cpp
)

# The source of docs/reference/ops.md. Internal ops are in Spec.md only.
set(LLVM_TARGET_DEFINITIONS AttnOps.td)
mlir_tablegen(ops.md -gen-dialect-doc -dialect=attn
  "-op-exclude-regex='^attn.(accumulate|attention_backward|chunks|convolve|linear_attention|normalize|partial|product|require|retention|rotate|threads|wgmma)'")
add_custom_target(AttnOpReference ALL DEPENDS ops.md)
