find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_program(ATTN_LIT lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
llvm_canonicalize_cmake_booleans(ATTN_PYTHON)
configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_subdirectory(Fuzz)
add_executable(attn-layout-test Unit/LayoutTest.cpp)
add_executable(attn-range-test Unit/RangeRulesTest.cpp)
target_link_libraries(attn-range-test PRIVATE AttnAnalysis)
add_executable(attn-sizes-test Unit/SizesTest.cpp)
target_link_libraries(attn-sizes-test PRIVATE AttnSizes)

# Build everything first.
add_custom_target(check-attn
  COMMAND ${ATTN_LIT} --verbose --show-unsupported ${CMAKE_CURRENT_BINARY_DIR}
  USES_TERMINAL)
