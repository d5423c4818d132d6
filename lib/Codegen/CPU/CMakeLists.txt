add_attn_library(AttnCodegenCPU
  Schedules.cpp
  LINKS AttnCodegenCommon
)
