add_attn_library(AttnSizes
  BranchSizes.cpp
  FunctionSizes.cpp
  Size.cpp
  SizeAlgebra.cpp
  Sizes.cpp
  Stretch.cpp
  Views.cpp
  LINKS AttnEmit
)
