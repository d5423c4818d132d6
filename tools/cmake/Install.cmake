# What `cmake --install` and CPack put in a prefix.

include(CMakePackageConfigHelpers)
set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Attn)

install(DIRECTORY include/attn ${PROJECT_BINARY_DIR}/include/attn TYPE INCLUDE
        FILES_MATCHING PATTERN *.h PATTERN *.h.inc PATTERN CMakeFiles EXCLUDE)
install(DIRECTORY dialect ${PROJECT_BINARY_DIR}/dialect
        DESTINATION ${include_dir}/attn/detail
        FILES_MATCHING PATTERN AttnDialect.h PATTERN Expr.h PATTERN *Ops.h
        PATTERN *.h.inc
        PATTERN CMakeFiles EXCLUDE)
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples dialect TYPE DOC
        PATTERN __pycache__ EXCLUDE REGEX "dialect/.*\\.(cpp|h|td|txt)$" EXCLUDE)

# The part of the package that needs no MLIR to use. Tools add themselves.
add_library(AttnDSL INTERFACE)
target_compile_features(AttnDSL INTERFACE cxx_std_20)
set_target_properties(AttnDSL PROPERTIES EXPORT_NAME DSL)
set_target_properties(AttnC PROPERTIES EXPORT_NAME C)
set_target_properties(AttnPlugin PROPERTIES EXPORT_NAME Plugin)
install(TARGETS AttnDSL AttnC AttnPlugin EXPORT AttnTargets
        LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}
        INCLUDES DESTINATION ${include_dir})

# The component MLIR: the pipelines, and each library of ours that they link.
set(pending AttnPipelines)
set(libraries)
while(pending)
  list(POP_FRONT pending library)
  if(library MATCHES "^Attn(.+)" AND NOT library IN_LIST libraries)
    list(APPEND libraries ${library})
    set_target_properties(${library} PROPERTIES EXPORT_NAME ${CMAKE_MATCH_1})
    get_target_property(links ${library} INTERFACE_LINK_LIBRARIES)
    list(APPEND pending ${links})
  endif()
endwhile()
install(TARGETS ${libraries} EXPORT AttnMLIRTargets
        INCLUDES DESTINATION ${include_dir} ${include_dir}/attn/detail)

foreach(targets AttnTargets AttnMLIRTargets)
  install(EXPORT ${targets} NAMESPACE Attn:: DESTINATION ${package_dir})
endforeach()
configure_file(${CMAKE_CURRENT_LIST_DIR}/AttnConfig.cmake.in
               package/AttnConfig.cmake @ONLY)
write_basic_package_version_file(package/AttnConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/AttnConfig.cmake
              ${PROJECT_BINARY_DIR}/package/AttnConfigVersion.cmake
              ${CMAKE_CURRENT_LIST_DIR}/AttnAddKernel.cmake
        DESTINATION ${package_dir})

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The attnc project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "MLIR compiler for attention kernels")
set(CPACK_PACKAGE_DESCRIPTION
    "Compiles attention graphs to fused kernels for CPUs and NVIDIA GPUs.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Kernels load OpenMP, so no file of the package names it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libgomp1)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "graphviz, libfmt-dev, libmlir-22-dev, mlir-22-tools")
include(CPack)
