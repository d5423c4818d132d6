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
  ScheduleFile.cpp
  Wrapper.cpp
  LINKS AttnInspect AttnImport AttnPipelines
)
# The cache tells compilers apart by this.
target_link_options(AttnDriver INTERFACE LINKER:--build-id=sha1)

set(header ${PROJECT_SOURCE_DIR}/include/attn/Runtime.h)
set(runtime ${PROJECT_BINARY_DIR}/lib/Runtime)
add_dependencies(AttnDriver AttnRuntime)
set_source_files_properties(Embedded.cpp PROPERTIES
  COMPILE_DEFINITIONS "ATTN_RUNTIME_HEADER=\"${header}\";ATTN_RUNTIME_DIR=\"${runtime}\""
  OBJECT_DEPENDS "${header};${runtime}/x86_64.bc;${runtime}/aarch64.bc"
  SKIP_PRECOMPILE_HEADERS ON)

# Apart from the rest, so that only the tools that link carry a linker.
find_package(LLD REQUIRED CONFIG HINTS ${LLVM_CMAKE_DIR}/../lld)
add_attn_library(AttnLinker Linker.cpp LINKS AttnDriver lldELF lldCommon)
