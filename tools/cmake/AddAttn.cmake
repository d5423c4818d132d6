# How attnc's own libraries and tools are built.

# TableGen reads the directory's include path, so this is not per target.
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
include_directories(SYSTEM ${PROJECT_BINARY_DIR} ${PROJECT_BINARY_DIR}/include
                    ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
add_compile_options(-Wall -Wextra -Wno-unused-parameter
                    -Wno-missing-field-initializers)

find_program(ATTN_LLD ld.lld HINTS ${LLVM_TOOLS_BINARY_DIR})
if(ATTN_LLD AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_link_options(-fuse-ld=lld)
endif()

if(ATTN_SANITIZE)
  # The shared runtime also serves the libraries that Python and mlir-opt load.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER}
                          --print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
                  OUTPUT_VARIABLE ATTN_SANITIZER_RUNTIME OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(GET ATTN_SANITIZER_RUNTIME PARENT_PATH runtimes)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined -shared-libsan LINKER:-rpath,${runtimes})
endif()

# MLIR's headers take longer to parse than any of our files takes to compile.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Precompiled.cpp CONTENT "")
add_library(AttnPrecompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
target_precompile_headers(AttnPrecompiled PRIVATE
                          ${CMAKE_CURRENT_LIST_DIR}/Precompiled.h)
target_link_libraries(AttnPrecompiled PRIVATE MLIR LLVM fmt::fmt)
add_dependencies(AttnPrecompiled AttnDialectIncGen)

# add_attn_library(Name source... [LINKS target...])
function(add_attn_library name)
  cmake_parse_arguments(ARG "" "" "LINKS" ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC ${ARG_LINKS} MLIR LLVM fmt::fmt)
  target_precompile_headers(${name} REUSE_FROM AttnPrecompiled)
  add_dependencies(${name} AttnDialectIncGen AttnPassesIncGen)
  set_property(GLOBAL APPEND PROPERTY ATTN_LIBRARIES ${name})
endfunction()

# add_attn_tool(name source... [LINKS target...])
function(add_attn_tool name)
  cmake_parse_arguments(ARG "" "" "LINKS" ${ARGN})
  add_executable(${name} ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${ARG_LINKS})
  install(TARGETS ${name} EXPORT AttnTargets)
endfunction()
