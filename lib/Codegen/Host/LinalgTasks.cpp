#include "lib/Codegen/Host/LinalgTasks.h"

#include "lib/Codegen/Common/Expr.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attn {
namespace {

/// Evaluations of the op's body that make a CPU task worth handing out.
constexpr int64_t kTaskWork = 1 << 15;
/// Keeps a task's innermost loop long enough to vectorise.
constexpr int64_t kMinTaskElements = 64;

/// Emits the loops of one op. Its parallel dimensions number the output's
/// elements in row-major order, and the last of them runs along a row.
class TaskEmitter {
public:
  explicit TaskEmitter(linalg::LinalgOp op);

  void emitElementTasks();
  void emitRunTasks();

private:
  Expr countPoints(ArrayRef<unsigned> dims);
  void setPoint(ArrayRef<unsigned> dims, Expr position);
  Expr enterTasks(Expr count);
  void forEachPoint(ArrayRef<unsigned> dims, const Carried &carried,
                    function_ref<void()> body);

  SmallVector<Value> getIndices(OpOperand &operand);
  Exprs loadOutputs();
  void storeOutputs(const Exprs &outputs);
  void evaluate(Exprs &outputs);
  void emitElement();
  bool reducesAcrossRows();
  void emitRow(Expr begin, Expr end);

  linalg::LinalgOp op;
  Builder b;
  SmallVector<unsigned> parallels, reductions;
  /// The size of each dimension, and the current coordinate in it.
  Exprs sizes, point;
};

TaskEmitter::TaskEmitter(linalg::LinalgOp op)
    : op(op), b(op.getLoc(), op), point(op.getNumLoops()) {
  op.getParallelDims(parallels);
  op.getReductionDims(reductions);
  for (const Range &range : op.createLoopRanges(b, op.getLoc()))
    sizes.emplace_back(
        b, getValueOrCreateConstantIndexOp(b, op.getLoc(), range.size));
}

Expr TaskEmitter::countPoints(ArrayRef<unsigned> dims) {
  Expr count = indexConstant(b, 1);
  for (unsigned dim : dims)
    count = count * sizes[dim];
  return count;
}

/// Sets the coordinates in `dims` from a row-major position among them.
void TaskEmitter::setPoint(ArrayRef<unsigned> dims, Expr position) {
  if (dims.empty())
    return;
  for (unsigned dim : llvm::reverse(dims.drop_front())) {
    point[dim] = position % sizes[dim];
    position = position / sizes[dim];
  }
  point[dims.front()] = position;
}

Expr TaskEmitter::enterTasks(Expr count) {
  auto loop =
      scf::ForallOp::create(b, ArrayRef(getAsOpFoldResult(count.value())),
                            ValueRange(), std::nullopt);
  b.setInsertionPointToStart(loop.getBody());
  return {b, loop.getInductionVar(0)};
}

void TaskEmitter::forEachPoint(ArrayRef<unsigned> dims, const Carried &carried,
                               function_ref<void()> body) {
  if (dims.empty())
    return body();
  forLoop(b, 0, sizes[dims.front()], 1, carried, [&](Expr coordinate) {
    point[dims.front()] = coordinate;
    forEachPoint(dims.drop_front(), carried, body);
  });
}

SmallVector<Value> TaskEmitter::getIndices(OpOperand &operand) {
  return llvm::map_to_vector(
      op.getMatchingIndexingMap(&operand).getResults(), [&](AffineExpr expr) {
        return affine::expandAffineExpr(b, b.getLoc(), expr, unwrap(point), {});
      });
}

Exprs TaskEmitter::loadOutputs() {
  Exprs outputs;
  for (OpOperand &init : op.getDpsInitsMutable())
    outputs.emplace_back(
        b, memref::LoadOp::create(b, init.get(), getIndices(init)));
  return outputs;
}

void TaskEmitter::storeOutputs(const Exprs &outputs) {
  for (auto [output, init] : llvm::zip_equal(outputs, op.getDpsInitsMutable()))
    memref::StoreOp::create(b, output, init.get(), getIndices(init));
}

/// Updates `outputs` by the op's region at the current point.
void TaskEmitter::evaluate(Exprs &outputs) {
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

/// Computes the element at the current point, reducing in registers.
void TaskEmitter::emitElement() {
  Exprs outputs = loadOutputs();
  forEachPoint(reductions, outputs, [&] { evaluate(outputs); });
  storeOutputs(outputs);
}

/// Whether an input's rows lie along the output's and are what is reduced, as
/// those of V are in P·V.
bool TaskEmitter::reducesAcrossRows() {
  return llvm::any_of(op.getDpsInputOperands(), [&](OpOperand *input) {
    AffineMap map = op.getMatchingIndexingMap(input);
    return map.getNumResults() > 0 &&
           map.getResults().back().isFunctionOfDim(parallels.back()) &&
           llvm::any_of(reductions,
                        [&](unsigned dim) { return map.isFunctionOfDim(dim); });
  });
}

/// Computes part of a row, with the innermost loop running along memory.
void TaskEmitter::emitRow(Expr begin, Expr end) {
  auto forEachColumn = [&](function_ref<void()> body) {
    forLoop(b, begin, end, 1, {}, [&](Expr column) {
      point[parallels.back()] = column;
      body();
    });
  };
  if (!reducesAcrossRows())
    return forEachColumn([&] { emitElement(); });
  forEachPoint(reductions, {}, [&] {
    forEachColumn([&] {
      Exprs outputs = loadOutputs();
      evaluate(outputs);
      storeOutputs(outputs);
    });
  });
}

void TaskEmitter::emitElementTasks() {
  setPoint(parallels, enterTasks(countPoints(parallels)));
  emitElement();
}

void TaskEmitter::emitRunTasks() {
  if (parallels.empty())
    return emitElementTasks();
  Expr elements = countPoints(parallels);
  Expr depth = max(countPoints(reductions), 1);
  Expr length = max(kTaskWork / depth, kMinTaskElements);

  // A task exists only if there are elements, so the width is not zero.
  Expr begin = enterTasks(ceilDiv(elements, length)) * length;
  Expr end = min(begin + length, elements);
  Expr width = sizes[parallels.back()];
  Expr firstRow = begin / width;
  forLoop(b, firstRow, ceilDiv(end, width), 1, {}, [&](Expr row) {
    setPoint(ArrayRef(parallels).drop_back(), row);
    Expr start = row * width;
    Expr firstColumn = max(begin - start, 0);
    emitRow(firstColumn, min(end - start, width));
  });
}

} // namespace

void replaceWithTasks(linalg::LinalgOp op, bool perElement) {
  TaskEmitter emitter(op);
  if (perElement)
    emitter.emitElementTasks();
  else
    emitter.emitRunTasks();
  op->erase();
}

} // namespace attn
