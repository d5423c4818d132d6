add_attn_library(AttnTiling
  ChooseSchedule.cpp
  Grid.cpp
  KeyPlan.cpp
  MaskAnalysis.cpp
  MergeSplits.cpp
  NarrowRegion.cpp
  ProductBounds.cpp
  ScheduleTable.cpp
  StoreRows.cpp
  Tile.cpp
  TileBackward.cpp
  TileBackwardApart.cpp
  TileBackwardInShares.cpp
  Tiler.cpp
  TileRecurrence.cpp
  LINKS AttnFusion
)
