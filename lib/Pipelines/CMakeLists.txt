add_attn_library(AttnPipelines
  Pipelines.cpp
  Registration.cpp
  LINKS AttnCPU AttnFrontend AttnNVGPU AttnTiling
)
