add_attn_library(AttnAnalysis
  RangeEmitter.cpp
  RangeRules.cpp
  RegionValues.cpp
  LINKS AttnEmit
)
