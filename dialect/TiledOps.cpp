// Verifiers of the tiled level. The labels are Spec.md's.

#include "dialect/Shapes.h"
#include "dialect/Verify.h"

using namespace mlir;
using namespace attn;

LogicalResult PartialOp::verify() {
  // C1
  ShapeFacts facts;
  AttentionExtents extents = {extentsOf(getQuery()), extentsOf(getKey()),
                              extentsOf(getValue()), extentsOf(getOutput()),
                              getPageTable()};
  if (failed(stateOperands(*this, extents, facts)) ||
      failed(verifySegments(*this, getSegments(), extents)))
    return failure();
  // C2
  Shape rows = getOutput().getType().getShape().drop_back();
  if (getOrigin().size() != rows.size())
    return emitOpError() << "needs " << rows.size() << " coordinates, not "
                         << getOrigin().size();
  // C3
  if (getHeads() && rows.size() < 2)
    return emitOpError("covers several heads of an output that has none");
  // C4
  if (getReduction() && !getUnnormalized())
    return emitOpError("may have a reduction only if it is unnormalized");
  size_t count = getUnnormalized() ? getReduction().has_value()
                                   : (getStatistics().empty() ? 0 : 2);
  auto fits = [&](Value statistic) {
    return succeeded(verifyCompatibleShape(shapeOf(statistic), rows));
  };
  if (getStatistics().size() != count || !llvm::all_of(getStatistics(), fits))
    return emitOpError() << "needs " << count << " statistics of "
                         << toString(rows);
  return success();
}

LogicalResult PartialOp::verifyRegions() {
  // C5
  if (!mapsStepsToTiles(getKeys()))
    return emitOpError(
        "needs a keys region from a step to a begin, an end and an i1");
  // C1
  return verifyAttentionRegions(*this);
}

SmallVector<ScalarRegion> PartialOp::getScalarRegions() {
  return describeAttentionRegions(*this, IntegerType::get(getContext(), 32));
}
