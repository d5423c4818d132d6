add_attn_library(AttnTarget
  Backend.cpp
  CudaToolkit.cpp
  KernelABI.cpp
  MachineCode.cpp
  Target.cpp
  LINKS AttnEmit
)
