add_attn_library(AttnLowering
  Detach.cpp
  FuseElementwise.cpp
  Loops/Distribute.cpp
  Loops/LinalgTasks.cpp
  Loops/SparseReductions.cpp
  LowerGraph.cpp
  LowerLayerGraph.cpp
  LowerReference.cpp
  LowerRetentionGraph.cpp
  LINKS AttnCPU AttnFusion AttnMemory
)
