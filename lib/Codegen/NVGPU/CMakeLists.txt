add_attn_library(AttnCodegenNVGPU
  Schedules.cpp
  LINKS AttnCodegenCommon
)
