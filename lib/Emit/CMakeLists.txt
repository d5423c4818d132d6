add_attn_library(AttnEmit
  Elementary.cpp
  Expr.cpp
  Float8.cpp
  Intrinsic.cpp
  LanePattern.cpp
  LoadCode.cpp
  MoveToBuffers.cpp
  Regions.cpp
  RowEpilogue.cpp
  Scope.cpp
  Strided.cpp
  Tasks.cpp
  WeightStore.cpp
  WidenFloats.cpp
  LINKS AttnDialect
)
