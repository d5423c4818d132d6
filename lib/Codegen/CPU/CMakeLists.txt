add_attn_library(AttnCodegenCPU
  Dots.cpp
  Functions.cpp
  Lanes.cpp
  LowerCpu.cpp
  Matrices.cpp
  Packing.cpp
  RegisterTile.cpp
  Schedules.cpp
  Tables.cpp
  Task.cpp
  VectorBody.cpp
  Vectors.cpp
  Visibility.cpp
  LINKS AttnCodegenCommon
)
