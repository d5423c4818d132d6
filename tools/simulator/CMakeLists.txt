# A stand-in for the CUDA driver, built as simulator/libcuda.so.1.
add_library(attn-simulator SHARED
  Driver/Context.cpp
  Driver/Device.cpp
  Driver/Kernels.cpp
  Driver/Memory.cpp
  Driver/Streams.cpp
  Driver/TensorMaps.cpp
  Instructions/Collective.cpp
  Instructions/Conversion.cpp
  Instructions/Copy.cpp
  Instructions/Decoders.cpp
  Instructions/Float.cpp
  Instructions/Fragments.cpp
  Instructions/Integer.cpp
  Instructions/Matrix.cpp
  Instructions/Memory.cpp
  Instructions/Move.cpp
  Instructions/Synchronization.cpp
  Instructions/TensorCopy.cpp
  Instructions/Wgmma.cpp
  Machine/Addressing.cpp
  Machine/Block.cpp
  Machine/GlobalMemory.cpp
  Machine/Launch.cpp
  Machine/MBarrier.cpp
  Machine/Registers.cpp
  Machine/SharedMemory.cpp
  Machine/Traffic.cpp
  Machine/Warp.cpp
  Machine/WgmmaQueue.cpp
  PTX/Lexer.cpp
  PTX/Parser.cpp
  PTX/Scopes.cpp
  PTX/Statement.cpp
)
set_target_properties(attn-simulator PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
)
target_include_directories(attn-simulator PRIVATE .)
target_link_libraries(attn-simulator PRIVATE fmt::fmt)
target_precompile_headers(attn-simulator PRIVATE
  <algorithm> <cmath> <functional> <map> <span> <string> <vector> <fmt/core.h>
)

# The tests wait for it in every kind of build, and Python loads it, so it is
# always optimised and never sanitised.
target_compile_options(attn-simulator PRIVATE
  -O2 -ffp-contract=off -fexceptions -frtti -fno-sanitize=all
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=x86-64-v3>
)
target_link_options(attn-simulator PRIVATE -fno-sanitize=all)
