add_attn_library(AttnEmit
  Elementary.cpp
  Expr.cpp
  MapTensors.cpp
  Scope.cpp
  Tasks.cpp
  WidenFloats.cpp
  LINKS AttnDialect
)
