cmake_minimum_required(VERSION 3.20)
project(c_user LANGUAGES C)

find_package(Attn 0.1 REQUIRED)
attn_add_kernel(cpu scale.mlir SHARED ENTRY scale)
attn_add_kernel(time scale.mlir NAME twice WEIGHTS twice.safetensors)
attn_add_kernel(train scale.mlir NAME learn GRADIENT WRT x OF out0)
attn_add_kernel(gpu scale.mlir TARGET sm_80)

add_executable(on-cpu on-cpu.c)
target_link_libraries(on-cpu PRIVATE gpu cpu time train Attn::C)
add_executable(on-gpu on-gpu.c)
target_link_libraries(on-gpu PRIVATE gpu)

enable_testing()
add_test(NAME on-cpu COMMAND on-cpu)
