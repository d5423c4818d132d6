// Verifies regions of scalar code. The labels are those of attn.attention in
// Spec.md.

#include "dialect/ScoreRegions.h"

#include "dialect/GradientOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace attn;

static bool isScalarOp(Operation &op) {
  auto isScalar = [](Type type) { return type.isIntOrIndexOrFloat(); };
  return isa<ReadOp, AccumulateOp>(op) ||
         (isa_and_present<arith::ArithDialect, math::MathDialect>(
              op.getDialect()) &&
          llvm::all_of(op.getOperandTypes(), isScalar) &&
          llvm::all_of(op.getResultTypes(), isScalar));
}

static bool isFromConstants(Value value) {
  Operation *op = value.getDefiningOp();
  return op && isScalarOp(*op) &&
         llvm::all_of(op->getOperands(), isFromConstants);
}

Type attn::typeInRegion(Value capture) {
  auto shaped = dyn_cast<ShapedType>(capture.getType());
  if (!shaped || !shaped.hasRank())
    return capture.getType();
  return TableType::get(capture.getContext(), shaped.getRank(),
                        shaped.getElementType());
}

static SmallVector<Type> listArguments(const ScalarRegion &scalar) {
  mlir::Builder b(scalar.region->getContext());
  SmallVector<Type> arguments(scalar.floats, b.getF32Type());
  arguments.append(scalar.rank,
                   scalar.coordinate ? scalar.coordinate : b.getIndexType());
  llvm::append_range(arguments, llvm::map_range(scalar.captures, typeInRegion));
  return arguments;
}

ScalarRegion attn::describeRegion(Region &region) {
  auto regions = cast<ScoreRegions>(region.getParentOp()).getScalarRegions();
  return *llvm::find_if(regions, [&](const ScalarRegion &scalar) {
    return scalar.region == &region;
  });
}

void attn::addIdentityBody(OpBuilder &b, Region &region) {
  SmallVector<Type> types = listArguments(describeRegion(region));
  Location location = region.getLoc();
  b.createBlock(&region, {}, types, SmallVector(types.size(), location));
  b.setInsertionPoint(YieldOp::create(b, location, region.getArgument(0)));
}

static LogicalResult verifyScalarCode(const ScalarRegion &scalar) {
  Region &region = *scalar.region;
  Operation *parent = region.getParentOp();
  StringRef name = scalar.name;
  mlir::Builder b(parent->getContext());
  SmallVector<Type> arguments = listArguments(scalar);
  // C7
  if (!llvm::equal(region.getArgumentTypes(), arguments))
    return parent->emitOpError()
           << "needs a " << name << " region that takes " << arguments;
  SmallVector<Type, 2> results = scalar.results;
  if (results.empty())
    results.push_back(b.getF32Type());
  auto yield = dyn_cast<YieldOp>(region.front().getTerminator());
  if (!yield || !llvm::equal(yield.getOperandTypes(), results))
    return parent->emitOpError()
           << "needs a " << name << " region that yields " << results;

  for (Operation &op : region.front()) {
    // C8
    if (&op != yield && !isScalarOp(op) &&
        !(isa<NormalizeOp>(op) && scalar.mayNormalize))
      return op.emitOpError() << "is not allowed in a " << name << " region";
    // C9. Folding moves constants out of a region that is not isolated, and CSE
    // what is computed from them but does not fold, as an inexact truncf.
    for (Value operand : op.getOperands())
      if (operand.getParentRegion() != &region && !isFromConstants(operand))
        return op.emitOpError("uses a value that is not captured");
  }
  return success();
}

/// Constraint C12. Back ends overwrite a row as they normalise it.
static LogicalResult verifyNormalization(Region &epilogue) {
  if (epilogue.getOps<NormalizeOp>().empty())
    return success();
  DenseSet<Value> stale = {epilogue.getArgument(0)};
  unsigned norms = 0;
  for (Operation &op : epilogue.front())
    if (isa<NormalizeOp>(op)
            ? ++norms > 1
            : llvm::any_of(op.getOperands(), [&](Value operand) {
                return stale.contains(operand);
              })) {
      if (isa<NormalizeOp, YieldOp>(op))
        return op.emitOpError("needs the element to pass through the one "
                              "attn.normalize of its epilogue");
      stale.insert_range(op.getResults());
    }
  return success();
}

LogicalResult attn::verifyScoreRegions(Operation *op) {
  for (const ScalarRegion &scalar : cast<ScoreRegions>(op).getScalarRegions())
    if (!scalar.region->empty() &&
        (failed(verifyScalarCode(scalar)) ||
         failed(verifyNormalization(*scalar.region))))
      return failure();
  return success();
}
