add_attn_library(AttnPipelines
  Pipelines.cpp
  Registration.cpp
  LINKS
  AttnCodegenCPU
  AttnCodegenHost
  AttnCodegenNVGPU
)
