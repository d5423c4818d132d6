# cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(attn_pipeline_example LANGUAGES CXX)

find_package(Attn REQUIRED COMPONENTS MLIR)

add_executable(my-opt my-opt.cpp)
target_link_libraries(my-opt PRIVATE Attn::Pipelines)

# my-opt leaves only upstream dialects, and the stock tools take it from there.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
file(STRINGS to-llvm.txt passes)
enable_testing()
add_test(NAME my-opt
         COMMAND my-opt ${here}/model.mlir --my-pipeline -o upstream.mlir)
add_test(NAME mlir-opt COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-opt upstream.mlir
                               ${passes} -o llvm.mlir)
add_test(NAME mlir-runner COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-runner llvm.mlir)
set_tests_properties(my-opt PROPERTIES FIXTURES_SETUP upstream)
set_tests_properties(mlir-opt PROPERTIES
                     FIXTURES_REQUIRED upstream FIXTURES_SETUP llvm)
set_tests_properties(mlir-runner PROPERTIES
                     FIXTURES_REQUIRED llvm PASS_REGULAR_EXPRESSION "^4.2000..e.01")
