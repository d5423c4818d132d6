add_attn_library(AttnInspect
  Dot.cpp
  Evaluator.cpp
  Explain.cpp
  GpuEstimates.cpp
  Labels.cpp
  Sass.cpp
  Scenario.cpp
  Survey.cpp
  TileMap.cpp
  Trace.cpp
  Work.cpp
  LINKS AttnPipelines
)
