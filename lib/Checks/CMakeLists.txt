add_attn_library(AttnChecks
  CheckAppends.cpp
  CheckData.cpp
  CheckSequences.cpp
  CheckShapes.cpp
  Hazards.cpp
  Search.cpp
  Uses.cpp
  LINKS AttnFusion
)
