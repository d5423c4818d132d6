add_attn_library(AttnAnalysis
  MaskAnalysis.cpp
  RangeEmitter.cpp
  RegionValues.cpp
  LINKS AttnCodegenCommon
)
