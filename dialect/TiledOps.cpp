// Verifiers of the tiled level.

#include "dialect/AttnDialect.h"

using namespace mlir;
using namespace attn;

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   KeyLoop, unsigned queryTile,
                                   unsigned keyTile, unsigned, unsigned,
                                   unsigned, unsigned, bool, bool, bool, bool) {
  constexpr unsigned maxTile = 1024;
  if (queryTile == 0 || keyTile == 0 || queryTile > maxTile ||
      keyTile > maxTile)
    return emitError() << "tiles must have 1 to " << maxTile
                       << " queries and keys, not " << queryTile << " and "
                       << keyTile;
  return success();
}

LogicalResult PartialOp::verify() {
  int64_t rank = getOutput().getType().getRank();
  if (std::ssize(getOrigin()) != rank - 1)
    return emitOpError() << "needs " << rank - 1 << " coordinates, not "
                         << getOrigin().size();
  if (getHeads() && rank < 3)
    return emitOpError("covers several heads of an output that has none");
  return success();
}
