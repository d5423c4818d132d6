add_attn_library(AttnConversion
  LowerGraph.cpp
  LowerReference.cpp
  MapTensors.cpp
  LINKS AttnCodegenCommon AttnTransforms
)
