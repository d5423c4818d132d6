#include "lib/Codegen/Host/LinalgTasks.h"

#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

/// Evaluations of the op's body that make a CPU task worth handing out.
static constexpr int64_t kTaskWork = 1 << 15;
/// Keeps a task's innermost loop long enough to vectorise.
static constexpr int64_t kMinTaskElements = 64;

namespace {

/// Emits the loops of one op. Its parallel dimensions number the output's
/// elements in row-major order, and the last of them runs along a row.
class TaskEmitter {
public:
  explicit TaskEmitter(linalg::LinalgOp op);

  void emitElementTasks();
  void emitRunTasks();

private:
  using Values = SmallVector<Value>;

  Value constant(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }
  template <typename OpT>
  Value apply(Value lhs, Value rhs) {
    return b.createOrFold<OpT>(lhs, rhs);
  }
  Value countPoints(ArrayRef<unsigned> dims);
  void setPoint(ArrayRef<unsigned> dims, Value position);
  Value enterTasks(Value count);
  Value enterLoop(Value begin, Value end);

  Values getIndices(OpOperand &operand);
  Values loadOutputs();
  void storeOutputs(ValueRange values);
  Values emitBody(ValueRange outputs);
  Values emitReduction(ArrayRef<unsigned> dims, ValueRange outputs);
  void emitElement() { storeOutputs(emitReduction(reductions, loadOutputs())); }
  void emitRow(Value begin, Value end);

  linalg::LinalgOp op;
  ImplicitLocOpBuilder b;
  SmallVector<unsigned> parallels, reductions;
  /// The size of each dimension, and the current coordinate in it.
  Values sizes, point;
};

} // namespace

TaskEmitter::TaskEmitter(linalg::LinalgOp op)
    : op(op), b(op.getLoc(), op), point(op.getNumLoops()) {
  op.getParallelDims(parallels);
  op.getReductionDims(reductions);
  for (const Range &range : op.createLoopRanges(b, op.getLoc()))
    sizes.push_back(
        getValueOrCreateConstantIndexOp(b, op.getLoc(), range.size));
}

Value TaskEmitter::countPoints(ArrayRef<unsigned> dims) {
  Value count = constant(1);
  for (unsigned dim : dims)
    count = apply<arith::MulIOp>(count, sizes[dim]);
  return count;
}

/// Sets the coordinates in `dims` from a row-major position among them.
void TaskEmitter::setPoint(ArrayRef<unsigned> dims, Value position) {
  if (dims.empty())
    return;
  for (unsigned dim : llvm::reverse(dims.drop_front())) {
    point[dim] = apply<arith::RemUIOp>(position, sizes[dim]);
    position = apply<arith::DivUIOp>(position, sizes[dim]);
  }
  point[dims.front()] = position;
}

Value TaskEmitter::enterTasks(Value count) {
  auto loop = scf::ForallOp::create(b, getAsOpFoldResult(ValueRange(count)),
                                    ValueRange(), std::nullopt);
  b.setInsertionPointToStart(loop.getBody());
  return loop.getInductionVar(0);
}

Value TaskEmitter::enterLoop(Value begin, Value end) {
  auto loop = scf::ForOp::create(b, begin, end, constant(1));
  b.setInsertionPointToStart(loop.getBody());
  return loop.getInductionVar();
}

TaskEmitter::Values TaskEmitter::getIndices(OpOperand &operand) {
  return llvm::map_to_vector(
      op.getMatchingIndexingMap(&operand).getResults(), [&](AffineExpr expr) {
        return affine::expandAffineExpr(b, b.getLoc(), expr, point, {});
      });
}

TaskEmitter::Values TaskEmitter::loadOutputs() {
  Values values;
  for (OpOperand &output : op.getDpsInitsMutable())
    values.push_back(
        memref::LoadOp::create(b, output.get(), getIndices(output)));
  return values;
}

void TaskEmitter::storeOutputs(ValueRange values) {
  for (auto [value, output] : llvm::zip_equal(values, op.getDpsInitsMutable()))
    memref::StoreOp::create(b, value, output.get(), getIndices(output));
}

/// Evaluates the op's region at the current point.
TaskEmitter::Values TaskEmitter::emitBody(ValueRange outputs) {
  IRMapping values;
  values.map(op.getRegionOutputArgs(), outputs);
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
    index.replaceAllUsesWith(point[index.getDim()]);
    index.erase();
  });
  for (Operation &inner : op.getBlock()->without_terminator())
    b.clone(inner, values);
  return llvm::map_to_vector(
      op.getBlock()->getTerminator()->getOperands(),
      [&](Value value) { return values.lookupOrDefault(value); });
}

/// Loops over `dims`, carrying the outputs in registers.
TaskEmitter::Values TaskEmitter::emitReduction(ArrayRef<unsigned> dims,
                                               ValueRange outputs) {
  if (dims.empty())
    return emitBody(outputs);
  Value zero = constant(0);
  auto loop =
      scf::ForOp::create(b, zero, sizes[dims.front()], constant(1), outputs);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  point[dims.front()] = loop.getInductionVar();
  scf::YieldOp::create(
      b, emitReduction(dims.drop_front(), loop.getRegionIterArgs()));
  return loop.getResults();
}

/// Computes part of a row. The innermost loop runs along memory: along the row
/// if an input does, as V does in P·V, and else along the reduction.
void TaskEmitter::emitRow(Value begin, Value end) {
  unsigned column = parallels.back();
  bool isRowInnermost =
      llvm::any_of(op.getDpsInputOperands(), [&](OpOperand *input) {
        ArrayRef<AffineExpr> exprs =
            op.getMatchingIndexingMap(input).getResults();
        return !exprs.empty() && exprs.back().isFunctionOfDim(column) &&
               llvm::any_of(reductions, [&](unsigned dim) {
                 return op.getMatchingIndexingMap(input).isFunctionOfDim(dim);
               });
      });
  if (!isRowInnermost) {
    point[column] = enterLoop(begin, end);
    return emitElement();
  }
  for (unsigned dim : reductions)
    point[dim] = enterLoop(constant(0), sizes[dim]);
  point[column] = enterLoop(begin, end);
  storeOutputs(emitBody(loadOutputs()));
}

void TaskEmitter::emitElementTasks() {
  setPoint(parallels, enterTasks(countPoints(parallels)));
  emitElement();
}

void TaskEmitter::emitRunTasks() {
  if (parallels.empty())
    return emitElementTasks();
  Value elements = countPoints(parallels);
  Value depth = countPoints(reductions);
  depth = apply<arith::MaxUIOp>(depth, constant(1));
  Value length = apply<arith::DivUIOp>(constant(kTaskWork), depth);
  length = apply<arith::MaxUIOp>(length, constant(kMinTaskElements));

  // A task exists only if there are elements, so no size below is zero.
  Value task = enterTasks(apply<arith::CeilDivUIOp>(elements, length));
  Value begin = apply<arith::MulIOp>(task, length);
  Value end =
      apply<arith::MinUIOp>(apply<arith::AddIOp>(begin, length), elements);
  Value width = sizes[parallels.back()];
  Value firstRow = apply<arith::DivUIOp>(begin, width);
  Value row = enterLoop(firstRow, apply<arith::CeilDivUIOp>(end, width));
  setPoint(ArrayRef(parallels).drop_back(), row);
  Value rowStart = apply<arith::MulIOp>(row, width);
  Value from =
      apply<arith::SubIOp>(apply<arith::MaxUIOp>(begin, rowStart), rowStart);
  emitRow(from,
          apply<arith::MinUIOp>(apply<arith::SubIOp>(end, rowStart), width));
}

void attn::replaceWithTasks(linalg::LinalgOp op, bool perElement) {
  TaskEmitter emitter(op);
  if (perElement)
    emitter.emitElementTasks();
  else
    emitter.emitRunTasks();
  op->erase();
}
