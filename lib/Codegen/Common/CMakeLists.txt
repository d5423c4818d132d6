add_attn_library(AttnCodegenCommon
  Buffers.cpp
  Chunks.cpp
  Elementary.cpp
  Expr.cpp
  MachineCode.cpp
  Normalizer.cpp
  Operands.cpp
  Regions.cpp
  RowEpilogue.cpp
  Schedule.cpp
  Scope.cpp
  Target.cpp
  Tasks.cpp
  LINKS AttnDialect
)
