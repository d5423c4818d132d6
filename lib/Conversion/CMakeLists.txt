add_attn_library(AttnConversion
  LowerGraph.cpp
  LowerReference.cpp
  LINKS AttnTransforms
)
