add_attn_library(AttnConversion
  LowerGraph.cpp
  LowerReference.cpp
  LowerRetentionGraph.cpp
  LINKS AttnTransforms
)
