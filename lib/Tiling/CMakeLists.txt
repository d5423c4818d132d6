add_attn_library(AttnTiling
  Buffers.cpp
  ChooseSchedule.cpp
  Grid.cpp
  KeyPlan.cpp
  MaskAnalysis.cpp
  MergeSplits.cpp
  NarrowRegion.cpp
  ProductBounds.cpp
  Splits.cpp
  Tile.cpp
  TileRetention.cpp
  Tiler.cpp
  LINKS AttnFusion
)
