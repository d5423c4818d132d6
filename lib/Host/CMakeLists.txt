add_attn_library(AttnHost
  ExpandForLLVM.cpp
  Failures.cpp
  LowerHost.cpp
  OutlineTasks.cpp
  QueueLoops.cpp
  RuntimeCalls.cpp
  WrapABI.cpp
  LINKS AttnMemory
)
