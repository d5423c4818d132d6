add_attn_library(AttnLowering
  Detach.cpp
  FuseElementwise.cpp
  Loops/Distribute.cpp
  Loops/LinalgTasks.cpp
  Loops/SparseReductions.cpp
  LowerGraph.cpp
  LowerReference.cpp
  ReferenceBackward.cpp
  LINKS AttnChecks
)
