add_attn_library(AttnGuardedParser GuardedParser.cpp)

add_attn_library(AttnDriver
  Compiler.cpp
  Dispatch.cpp
  Embedded.cpp
  GraphFile.cpp
  Header.cpp
  HostCodegen.cpp
  Jit.cpp
  KernelCache.cpp
  OutputFiles.cpp
  Parts.cpp
  ScheduleFile.cpp
  WeightFile.cpp
  Wrapper.cpp
  LINKS AttnGuardedParser AttnInspect AttnNVGPU AttnOnnx AttnPipelines
)
# The cache tells compilers apart by this.
target_link_options(AttnDriver INTERFACE LINKER:--build-id=sha1)

set(header ${PROJECT_SOURCE_DIR}/include/attn/Runtime.h)
set(runtime ${PROJECT_BINARY_DIR}/lib/Runtime)
set(macros ${CMAKE_CURRENT_BINARY_DIR}/SystemMacros.txt)
add_custom_command(
  OUTPUT ${macros}
  COMMAND ${CMAKE_C_COMPILER} -D_GNU_SOURCE -dM -E -xc -o ${macros}
          ${CMAKE_CURRENT_SOURCE_DIR}/SystemHeaders.h
  DEPENDS SystemHeaders.h
  VERBATIM)
add_dependencies(AttnDriver AttnRuntime)
set_source_files_properties(Embedded.cpp PROPERTIES
  COMPILE_DEFINITIONS "ATTN_RUNTIME_HEADER=\"${header}\";ATTN_RUNTIME_DIR=\"${runtime}\";ATTN_SYSTEM_MACROS=\"${macros}\""
  OBJECT_DEPENDS "${header};${runtime}/x86_64.bc;${runtime}/aarch64.bc;${macros}"
  SKIP_PRECOMPILE_HEADERS ON)

# Apart from the rest, so that only the tools that link carry a linker.
find_package(LLD REQUIRED CONFIG HINTS ${LLVM_CMAKE_DIR}/../lld)
add_attn_library(AttnLinker Linker.cpp LINKS AttnDriver lldELF lldCommon)
