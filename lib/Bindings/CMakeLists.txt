find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind REQUIRED CONFIG)

nanobind_add_module(AttnPython NB_SUPPRESS_WARNINGS Module.cpp PyTorch.cpp Shortcuts.cpp)
target_link_libraries(AttnPython PRIVATE AttnC fmt::fmt)
target_compile_definitions(AttnPython PRIVATE ATTN_VERSION="${PROJECT_VERSION}")

# build/python can be imported from as it stands.
set(package ${PROJECT_BINARY_DIR}/python/attnc)
set_target_properties(AttnPython PROPERTIES
  OUTPUT_NAME _core
  LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH $ORIGIN/lib)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS attnc/*.py attnc/*.pyi attnc/torch attnc/transformers)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
# PyTorch finds its back ends in the metadata beside a package.
file(CONFIGURE OUTPUT ${package}.dist-info/METADATA
     CONTENT "Metadata-Version: 2.1\nName: attnc\nVersion: ${PROJECT_VERSION}\n")
file(CONFIGURE OUTPUT ${package}.dist-info/entry_points.txt
     CONTENT "[torch_dynamo_backends]\nattnc = attnc.torch:compile_backend\n")
