add_attn_library(AttnConversion
  Detach.cpp
  LowerGraph.cpp
  LowerReference.cpp
  LowerRetentionGraph.cpp
  LINKS AttnTransforms
)
