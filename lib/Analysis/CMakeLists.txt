add_attn_library(AttnAnalysis
  MatchLog.cpp
  RangeEmitter.cpp
  RangeRules.cpp
  Reach.cpp
  RegionValues.cpp
  LINKS AttnEmit
)
