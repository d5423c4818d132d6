add_attn_tool(attn-compile attn-compile/attn-compile.cpp
              LINKS AttnRunner AttnLinker)
add_attn_tool(attn-lsp-server attn-lsp-server/attn-lsp-server.cpp
              LINKS AttnDialect)
add_attn_tool(attn-opt attn-opt/attn-opt.cpp
              LINKS AttnGuardedParser AttnPipelines)
add_attn_tool(attn-run attn-run/attn-run.cpp LINKS AttnRunner)
add_attn_tool(attn-translate attn-translate/attn-translate.cpp LINKS AttnDriver)

add_library(AttnPlugin MODULE plugin/AttnPlugin.cpp)
target_link_libraries(AttnPlugin PRIVATE AttnPipelines)
target_precompile_headers(AttnPlugin REUSE_FROM AttnPrecompiled)
set_target_properties(AttnPlugin PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_compile_definitions(AttnPlugin PRIVATE ATTN_VERSION="${PROJECT_VERSION}")
