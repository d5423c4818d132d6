add_attn_library(AttnGradient
  Adjoints.cpp
  Differentiate.cpp
  PlaceStops.cpp
  Rules/Attention.cpp
  Rules/Control.cpp
  Rules/Graph.cpp
  Rules/Linalg.cpp
  Rules/LoopNest.cpp
  Rules/Reduction.cpp
  Rules/Rules.cpp
  Rules/Tensor.cpp
  SavedValues.cpp
  ScalarAdjoints.cpp
  LINKS AttnLowering AttnMemory
)
