# cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(attn_dsl_example LANGUAGES CXX)

find_package(Attn REQUIRED)

# Without CPUS the kernel is for the machine that builds it.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(levels CPUS x86-64-v4 x86-64-v3 x86-64-v2)
endif()
attn_add_kernel(window window.cpp REQUIRE_FUSION ${levels})

add_executable(attend main.cpp)
target_link_libraries(attend PRIVATE window)

# More graphs to read, which are built only when named with --target.
attn_add_kernel(variants variants.cpp)
attn_add_kernel(layers layers.cpp)
attn_add_kernel(gated gated.cpp)
set_target_properties(variants layers gated PROPERTIES EXCLUDE_FROM_ALL ON)

enable_testing()
add_test(NAME attend COMMAND attend)
