option(ATTN_ENABLE_ONNX "Read ONNX models; needs libonnx-dev" ON)
if(NOT ATTN_ENABLE_ONNX)
  add_attn_library(AttnImport Disabled.cpp)
  return()
endif()

find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED CONFIG)
add_attn_library(AttnImport
  Broadcasts.cpp
  Emitter.cpp
  ImportOnnx.cpp
  IndexFormula.cpp
  Model.cpp
  Node.cpp
  Operators/Attention.cpp
  Operators/Einsum.cpp
  Operators/Elementwise.cpp
  Operators/Indexing.cpp
  Operators/Products.cpp
  Operators/Reductions.cpp
  Operators/Scatters.cpp
  Operators/Shapes.cpp
  Size.cpp
  Symbols.cpp
  Views.cpp
  Weights.cpp
  LINKS AttnTransforms
)
target_link_libraries(AttnImport PRIVATE onnx_proto protobuf::libprotobuf)
