add_attn_library(AttnFrontend
  ConvertForeign.cpp
  Raise/Element.cpp
  Raise/Guards.cpp
  Raise/Products.cpp
  Raise/Raise.cpp
  Raise/Softmax.cpp
  Raise/Stretches.cpp
  Raise/Unfold.cpp
  Raise/Views.cpp
  SelectEntries.cpp
  LINKS AttnChecks
)
add_subdirectory(Onnx)
