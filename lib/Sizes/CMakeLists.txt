add_attn_library(AttnSizes
  FunctionSizes.cpp
  Size.cpp
  SizeAlgebra.cpp
  Sizes.cpp
  Stretch.cpp
  Views.cpp
  LINKS AttnEmit
)
