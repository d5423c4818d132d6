add_attn_library(AttnBackendShared
  Chunks.cpp
  Dependences.cpp
  Normalizer.cpp
  Operands.cpp
  PairCode.cpp
  Products.cpp
  LINKS AttnEmit
)
