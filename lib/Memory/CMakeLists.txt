add_attn_library(AttnMemory
  Branches.cpp
  BufferizableAttention.cpp
  Bufferize.cpp
  ByteSize.cpp
  Caches.cpp
  CarriedTensors.cpp
  FreeBuffers.cpp
  PlanWorkspace.cpp
  TieWeights.cpp
  LINKS AttnSizes AttnTarget
)
