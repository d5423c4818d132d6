add_attn_library(AttnFusion
  ExpandLayers.cpp
  Fuse.cpp
  FuseProducts.cpp
  MatchAttention.cpp
  PeelMasks.cpp
  Retention/Epilogue.cpp
  Retention/FindDecay.cpp
  Retention/FuseRetention.cpp
  Retention/RowSums.cpp
  ScalarRegions.cpp
  Scalarizer.cpp
  SpelledSoftmax.cpp
  WeightsInBlocks.cpp
  LINKS AttnChecks AttnCPU AttnFrontend AttnNVGPU AttnSizes
)
