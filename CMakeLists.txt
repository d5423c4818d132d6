cmake_minimum_required(VERSION 3.20)
project(attnc VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# LLVM's libraries are often outside the loader's own folders.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

option(ATTN_PYTHON "Build the Python package; Python_EXECUTABLE needs nanobind" OFF)
option(ATTN_SANITIZE "Build with ASan and UBSan, and build the fuzzers; needs Clang" OFF)

find_package(MLIR 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
find_package(fmt REQUIRED)

list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR}
     ${PROJECT_SOURCE_DIR}/tools/cmake)
include(GNUInstallDirs)
include(TableGen)
include(AddLLVM)
include(AddMLIR)
include(AddAttn)

add_subdirectory(dialect)
add_subdirectory(include/attn)
add_subdirectory(lib)
add_subdirectory(tools)
if(ATTN_PYTHON)
  add_subdirectory(lib/Bindings)
endif()
if(ATTN_SANITIZE)
  # The parsers tell the fuzzers which of their branches an input took.
  foreach(parser AttnDialect AttnOnnx AttnRunner)
    target_compile_options(${parser} PRIVATE
      -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
  endforeach()
endif()
if(NOT SKBUILD)
  add_subdirectory(tools/simulator)
  add_subdirectory(test)
  include(Install)
endif()
