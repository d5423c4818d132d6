option(ATTN_ENABLE_ONNX "Read ONNX models; needs libonnx-dev" ON)
if(NOT ATTN_ENABLE_ONNX)
  add_attn_library(AttnOnnx Disabled.cpp)
  return()
endif()

find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED CONFIG)
add_attn_library(AttnOnnx
  Branch.cpp
  Broadcasts.cpp
  Emitter.cpp
  Formats.cpp
  ImportOnnx.cpp
  IndexFormula.cpp
  InlineData.cpp
  Model.cpp
  Node.cpp
  Operators/Attention.cpp
  Operators/Einsum.cpp
  Operators/Elementwise.cpp
  Operators/FusedNorms.cpp
  Operators/GroupQuery.cpp
  Operators/Indexing.cpp
  Operators/Products.cpp
  Operators/Quantized.cpp
  Operators/Recurrences.cpp
  Operators/Reductions.cpp
  Operators/Rotary.cpp
  Operators/RuntimeAttention.cpp
  Operators/Scatters.cpp
  Operators/Scores.cpp
  Operators/Shapes.cpp
  Symbols.cpp
  Views.cpp
  Weights.cpp
  LINKS AttnFrontend
)
target_link_libraries(AttnOnnx PRIVATE onnx_proto protobuf::libprotobuf)
