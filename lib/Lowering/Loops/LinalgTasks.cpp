#include "lib/Lowering/Loops/LinalgTasks.h"

#include "lib/Emit/Tasks.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attn {

SmallVector<unsigned> getLongLoops(linalg::LinalgOp op) {
  SmallVector<unsigned> loops;
  for (auto [loop, size] : llvm::enumerate(op.getStaticLoopRanges()))
    if (size != 1)
      loops.push_back(loop);
  return loops;
}

SmallVector<linalg::LinalgOp> findHostOps(func::FuncOp function) {
  SmallVector<linalg::LinalgOp> ops;
  function.walk([&](linalg::LinalgOp op) {
    if (!op->getParentOfType<scf::ForallOp>())
      ops.push_back(op);
  });
  return ops;
}

Expr enterTasks(Expr count) {
  scf::ForallOp loop = forEachTask(count, [](Expr) {});
  count.builder().setInsertionPointToStart(loop.getBody());
  return {count.builder(), loop.getInductionVar(0)};
}

LinalgLoops::LinalgLoops(Builder &b, linalg::LinalgOp op)
    : op(op), b(b), point(op.getNumLoops(), indexConstant(b, 0)) {
  SmallVector<utils::IteratorType> kinds = op.getIteratorTypesArray();
  for (unsigned dim : getLongLoops(op))
    (kinds[dim] == utils::IteratorType::parallel ? parallels : reductions)
        .push_back(dim);
  for (const Range &range : op.createLoopRanges(b, op.getLoc()))
    sizes.emplace_back(
        b, getValueOrCreateConstantIndexOp(b, op.getLoc(), range.size));
  for (auto [size, known] : llvm::zip_equal(sizes, op.getStaticLoopRanges()))
    if (ShapedType::isStatic(known))
      size = indexConstant(b, known);
}

Expr LinalgLoops::countPoints(ArrayRef<unsigned> dims) {
  Expr count = indexConstant(b, 1);
  for (unsigned dim : dims)
    count = count * sizes[dim];
  return count;
}

void LinalgLoops::setPoint(ArrayRef<unsigned> dims, Expr position) {
  auto counts = llvm::map_to_vector(dims, [&](unsigned i) { return sizes[i]; });
  for (auto [dim, coordinate] : llvm::zip(dims, delinearize(position, counts)))
    point[dim] = coordinate;
}

void LinalgLoops::forEachPoint(ArrayRef<unsigned> dims, const Carried &carried,
                               function_ref<void()> body) {
  if (dims.empty())
    return body();
  forLoop(b, 0, sizes[dims.front()], 1, carried, [&](Expr coordinate) {
    point[dims.front()] = coordinate;
    forEachPoint(dims.drop_front(), carried, body);
  });
}

SmallVector<Value> LinalgLoops::getIndices(OpOperand &operand) {
  return *affine::expandAffineMap(
      b, b.getLoc(), op.getMatchingIndexingMap(&operand), unwrap(point));
}

Exprs LinalgLoops::loadOutputs() {
  Exprs outputs;
  for (OpOperand &init : op.getDpsInitsMutable())
    outputs.emplace_back(
        b, memref::LoadOp::create(b, init.get(), getIndices(init)));
  return outputs;
}

void LinalgLoops::storeOutputs(const Exprs &outputs) {
  for (auto [output, init] : llvm::zip_equal(outputs, op.getDpsInitsMutable()))
    memref::StoreOp::create(b, output, init.get(), getIndices(init));
}

void LinalgLoops::evaluate(Exprs &outputs) {
  IRMapping values;
  values.map(op.getRegionOutputArgs(), unwrap(outputs));
  for (OpOperand *input : op.getDpsInputOperands()) {
    Value value = input->get();
    if (!op.isScalar(input))
      value = memref::LoadOp::create(b, value, getIndices(*input));
    values.map(op.getMatchingBlockArgument(input), value);
  }
  // The region is emitted once, so its own coordinates can be replaced.
  op.getBlock()->walk([&](linalg::IndexOp index) {
    if (index->getParentOfType<linalg::LinalgOp>() != op)
      return;
    index.replaceAllUsesWith(point[index.getDim()].value());
    index.erase();
  });
  for (Operation &inner : op.getBlock()->without_terminator())
    b.clone(inner, values);
  for (auto [output, yielded] :
       llvm::zip_equal(outputs, op.getBlock()->getTerminator()->getOperands()))
    output = {b, values.lookupOrDefault(yielded)};
}

void LinalgLoops::emitScalarElement() {
  Exprs outputs = loadOutputs();
  forEachPoint(reductions, outputs, [&] { evaluate(outputs); });
  storeOutputs(outputs);
}

void LinalgLoops::emitElementTasks() {
  setPoint(parallels, enterTasks(countPoints(parallels)));
  emitScalarElement();
}

} // namespace attn
