# This library includes no MLIR, so the precompiled header would only slow it.
add_library(AttnRunner STATIC
  Accuracy.cpp
  Device.cpp
  HostTensor.cpp
  Inputs.cpp
  Invocation.cpp
  Npy.cpp
  Results.cpp
  Runner.cpp
  Safetensors.cpp
  SampleInputs.cpp
  Tuner.cpp)
target_link_libraries(AttnRunner PUBLIC AttnDriver LLVM fmt::fmt)
