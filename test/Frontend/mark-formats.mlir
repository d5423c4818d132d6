// Arguments and results learn the format of their bytes, through appends. Other
// types have none, or callers could pass bytes for them.
// RUN: attn-opt %s --attn-select-entries | FileCheck %s

!bytes = tensor<?x4xi8>
!floats = tensor<?x8xf32>

// CHECK: @step(%arg0: tensor<?x8xf32>, %arg1: tensor<?x4xi8> {attn.format = "int4"},
// CHECK-SAME: %arg2: tensor<?x4xi8>, %arg3: index)
// CHECK-SAME: -> (tensor<?x4xi8> {attn.format = "int4"}, tensor<?x4xi8>)
func.func @step(%new: !floats {attn.format = "int4"}, %cache: !bytes, %other: !bytes,
                %past: index) -> (!bytes, !bytes) {
  %rows = attn.quantize int4 %new : (!floats) -> !bytes
  %all = attn.append %rows to %cache at(%past : index) : !bytes, !bytes
  return %all, %other : !bytes, !bytes
}
