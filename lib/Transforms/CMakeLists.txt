add_attn_library(AttnTransforms
  CheckShapes.cpp
  Fuse.cpp
  FuseElementwise.cpp
  MapTensors.cpp
  MatchAttention.cpp
  ScalarRegions.cpp
  Scalarizer.cpp
  Sizes.cpp
  Tiling/Grid.cpp
  Tiling/KeyPlan.cpp
  Tiling/MergeSplits.cpp
  Tiling/NarrowRegion.cpp
  Tiling/Tile.cpp
  Tiling/Tiler.cpp
  WidenFloats.cpp
  LINKS AttnAnalysis AttnCodegenCPU AttnCodegenNVGPU
)
