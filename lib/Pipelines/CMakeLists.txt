add_attn_library(AttnPipelines
  Pipelines.cpp
  Registration.cpp
  LINKS AttnCPU AttnFrontend AttnGradient AttnNVGPU AttnTiling
)
