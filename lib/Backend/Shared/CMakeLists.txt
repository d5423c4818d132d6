add_attn_library(AttnBackendShared
  Chunks.cpp
  Normalizer.cpp
  Operands.cpp
  Regions.cpp
  RowEpilogue.cpp
  LINKS AttnEmit AttnTarget
)
