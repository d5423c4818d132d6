add_library(AttnC SHARED Kernel.cpp)
target_link_libraries(AttnC PRIVATE AttnDriver)
# The compiler's own symbols stay inside, apart from any other MLIR's.
target_link_options(AttnC PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
set_target_properties(AttnC PROPERTIES
  OUTPUT_NAME attn
  SOVERSION 0
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/Exports.map
  INSTALL_RPATH_USE_LINK_PATH ON)
