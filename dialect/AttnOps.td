include "dialect/GraphOps.td"
include "dialect/FusedOps.td"
include "dialect/TiledOps.td"
include "dialect/HopperOps.td"
