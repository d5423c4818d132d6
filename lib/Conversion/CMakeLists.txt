add_attn_library(AttnConversion
  Detach.cpp
  LowerGraph.cpp
  LowerLayerGraph.cpp
  LowerReference.cpp
  LowerRetentionGraph.cpp
  LINKS AttnTransforms
)
