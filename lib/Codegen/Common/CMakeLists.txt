add_attn_library(AttnCodegenCommon
  Buffers.cpp
  Expr.cpp
  MachineCode.cpp
  Normalizer.cpp
  Operands.cpp
  Regions.cpp
  Schedule.cpp
  Scope.cpp
  Target.cpp
  Tasks.cpp
  LINKS AttnDialect
)
