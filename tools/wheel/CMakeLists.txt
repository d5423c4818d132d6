# The binaries of an installed Python package. One library holds the C API, the
# tools, and what they use of LLVM and MLIR. It is linked from the objects of
# the ordinary build, and replaces that build's library of the same name.

get_property(own GLOBAL PROPERTY ATTN_LIBRARIES)
list(APPEND own AttnRunner)
list(TRANSFORM own REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE archives)
file(GLOB upstream ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a
     ${LLVM_LIBRARY_DIR}/liblld*.a)

add_library(AttnStandalone SHARED EXCLUDE_FROM_ALL Absent.cpp $<TARGET_OBJECTS:AttnC>)
add_dependencies(AttnStandalone ${own})
target_link_libraries(AttnStandalone PRIVATE
  -Wl,--start-group ${archives} ${upstream} -Wl,--end-group
  "$<$<BOOL:${ATTN_ENABLE_ONNX}>:onnx_proto;protobuf>" fmt::fmt z zstd)
# Nothing of LLVM is exported, so a process may hold another, such as Triton's.
target_link_options(AttnStandalone PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map
  LINKER:--gc-sections,--build-id=sha1,-z,defs)
set_target_properties(AttnStandalone PROPERTIES
  OUTPUT_NAME attn
  SUFFIX .so.0
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/Exports.map
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)

add_custom_target(AttnWheel DEPENDS AttnPython)
set(component COMPONENT python EXCLUDE_FROM_ALL)

# A tool's `main` moves into the library, and a stub of the tool's name calls it.
foreach(tool attn-compile attn-lsp-server attn-opt attn-run attn-translate)
  string(MAKE_C_IDENTIFIER ${tool}-main main)
  add_custom_command(
    OUTPUT ${main}.o
    COMMAND ${CMAKE_OBJCOPY} --redefine-sym main=${main} $<TARGET_OBJECTS:${tool}> ${main}.o
    DEPENDS ${tool}
    VERBATIM)
  target_sources(AttnStandalone PRIVATE ${main}.o)

  add_executable(${tool}-stub EXCLUDE_FROM_ALL Stub.c)
  target_compile_definitions(${tool}-stub PRIVATE ATTN_MAIN=${main})
  target_link_libraries(${tool}-stub PRIVATE AttnStandalone)
  set_target_properties(${tool}-stub PROPERTIES
    OUTPUT_NAME ${tool}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH $ORIGIN/../lib
    INSTALL_RPATH_USE_LINK_PATH OFF)
  add_dependencies(AttnWheel ${tool}-stub)
  install(TARGETS ${tool}-stub RUNTIME DESTINATION attnc/bin ${component})
endforeach()

install(TARGETS AttnPython LIBRARY DESTINATION attnc ${component})
install(TARGETS AttnStandalone LIBRARY DESTINATION attnc/lib ${component})
install(FILES attnc_tools.py DESTINATION . ${component})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/attn DESTINATION attnc/include ${component}
        FILES_MATCHING PATTERN *.h REGEX "/(Dialect|Passes|Pipelines)\\.h$" EXCLUDE)

# It keeps its name, so that PyTorch and attnc share whichever copy loads first.
find_file(ATTN_OPENMP libgomp.so.1 HINTS ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
file(REAL_PATH ${ATTN_OPENMP} openmp)
install(FILES ${openmp} DESTINATION attnc/lib RENAME libgomp.so.1 ${component})
