add_attn_tool(attn-opt attn-opt/attn-opt.cpp LINKS AttnCodegenCommon)
