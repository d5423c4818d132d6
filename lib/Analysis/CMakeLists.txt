add_attn_library(AttnAnalysis
  MaskAnalysis.cpp
  RangeEmitter.cpp
  RangeRules.cpp
  RegionValues.cpp
  LINKS AttnCodegenCommon
)
