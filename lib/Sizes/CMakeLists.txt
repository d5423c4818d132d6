add_attn_library(AttnSizes
  Size.cpp
  SizeAlgebra.cpp
  Sizes.cpp
  Stretch.cpp
  LINKS AttnAnalysis
)
