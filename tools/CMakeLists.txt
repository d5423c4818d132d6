add_attn_tool(attn-compile attn-compile/attn-compile.cpp
              LINKS AttnDriver AttnLinker)
add_attn_tool(attn-opt attn-opt/attn-opt.cpp LINKS AttnPipelines)
add_attn_tool(attn-run attn-run/attn-run.cpp LINKS AttnRunner)
