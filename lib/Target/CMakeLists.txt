add_attn_library(AttnTarget
  MachineCode.cpp
  Schedule.cpp
  Target.cpp
  LINKS AttnDialect
)
