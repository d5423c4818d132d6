add_attn_library(AttnCodegenHost
  BufferizableAttention.cpp
  Bufferize.cpp
  Caches.cpp
  Distribute.cpp
  ExpandForLLVM.cpp
  FreeBuffers.cpp
  KernelABI.cpp
  LinalgTasks.cpp
  LowerHost.cpp
  OutlineTasks.cpp
  RowGroups.cpp
  PlanWorkspace.cpp
  RuntimeCalls.cpp
  SelectEntries.cpp
  WrapABI.cpp
  LINKS AttnCodegenCPU
)
