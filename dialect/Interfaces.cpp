#include "dialect/Verify.h"

using namespace mlir;
using namespace attn;

#include "dialect/Interfaces.cpp.inc"

static LogicalResult verify(const ScalarRegion &scalar) {
  if (scalar.mayNormalize)
    return verifyEpilogue(*scalar.region, scalar.rank, scalar.captures);
  mlir::Builder b(scalar.region->getContext());
  SmallVector<Type> leading(scalar.floats, b.getF32Type());
  leading.append(scalar.rank,
                 scalar.coordinate ? scalar.coordinate : b.getIndexType());
  SmallVector<Type, 2> results = scalar.results;
  if (results.empty())
    results.push_back(b.getF32Type());
  return verifyScalarRegion(*scalar.region, scalar.name, leading,
                            scalar.captures, results);
}

LogicalResult attn::verifyScoreRegions(Operation *op) {
  return success(llvm::all_of(
      cast<ScoreRegions>(op).getScalarRegions(),
      [](const ScalarRegion &scalar) { return succeeded(verify(scalar)); }));
}
