include "dialect/FusedOps.td"
include "dialect/TiledOps.td"
