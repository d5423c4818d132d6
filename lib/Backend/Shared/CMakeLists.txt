add_attn_library(AttnBackendShared
  Chunks.cpp
  Normalizer.cpp
  Operands.cpp
  LINKS AttnEmit AttnTarget
)
