add_attn_library(AttnInspect
  Dot.cpp
  Evaluator.cpp
  Explain.cpp
  Labels.cpp
  Scenario.cpp
  Survey.cpp
  TileMap.cpp
  Trace.cpp
  LINKS AttnPipelines
)
