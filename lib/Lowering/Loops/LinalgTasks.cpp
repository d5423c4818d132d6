#include "lib/Lowering/Loops/LinalgTasks.h"

#include "lib/Backend/CPU/VectorBody.h"
#include "lib/Backend/CPU/Vectors.h"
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
/// A run begins at a multiple of this, and so at a whole vector on any target.
constexpr int64_t kRunAlignment = 64;
/// A loop that is known to be shorter stays scalar.
constexpr int64_t kMinVectorLoop = 4;

Expr enterTasks(Expr count) {
  Builder &b = count.builder();
  auto loop =
      scf::ForallOp::create(b, ArrayRef(getAsOpFoldResult(count.value())),
                            ValueRange(), std::nullopt);
  b.setInsertionPointToStart(loop.getBody());
  return {b, loop.getInductionVar(0)};
}

/// Emits the loops of one op. Its parallel dimensions number the output's
/// elements in row-major order, and the last of them runs along a row.
class TaskEmitter {
public:
  TaskEmitter(Builder &b, linalg::LinalgOp op, std::optional<cpu::Simd> simd);

  void emitElementTasks();
  void emitRunTasks();

  /// For a RowGroup, whose rows are the first `depth` parallel dimensions.
  Expr countRows(size_t depth);
  Expr countWorkPerRow(size_t depth);
  void emitGroupRow(size_t depth, Expr row);

private:
  Expr countPoints(ArrayRef<unsigned> dims);
  void setPoint(ArrayRef<unsigned> dims, Expr position);
  void forEachPoint(ArrayRef<unsigned> dims, const Carried &carried,
                    function_ref<void()> body);

  SmallVector<Value> getIndices(OpOperand &operand);
  Exprs loadOutputs();
  void storeOutputs(const Exprs &outputs);
  void evaluate(Exprs &outputs);
  bool canVectorize(unsigned dim);
  bool reducesInVectors();
  bool reducesAcrossRows();
  void emitElement();
  void emitVectorReduction();
  void emitRow(Expr begin, Expr end);
  void emitVectorRow(Expr begin, Expr end);

  linalg::LinalgOp op;
  Builder &b;
  std::optional<cpu::Simd> simd;
  /// These leave out the dimensions of static size 1.
  SmallVector<unsigned> parallels, reductions;
  /// The size of each dimension, and the current coordinate in it.
  Exprs sizes, point;
};

TaskEmitter::TaskEmitter(Builder &b, linalg::LinalgOp op,
                         std::optional<cpu::Simd> simd)
    : op(op), b(b), simd(simd), point(op.getNumLoops(), indexConstant(b, 0)) {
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

bool TaskEmitter::canVectorize(unsigned dim) {
  return simd && cpu::VectorBody::supports(op) &&
         sizes[dim].asConstant().value_or(kMinVectorLoop) >= kMinVectorLoop;
}

bool TaskEmitter::reducesInVectors() {
  return !reductions.empty() && canVectorize(reductions.back()) &&
         cpu::VectorBody::findCombiner(op);
}

/// Each lane reduces its share of the terms, and then the lanes are combined.
void TaskEmitter::emitVectorReduction() {
  cpu::VectorBody body(b, op, reductions.back(), *simd, point);
  Expr width = sizes[reductions.back()];
  Exprs partial = {body.neutral()};
  // What the lanes share may read a table that is empty if the row is.
  ifThen(width > 0, partial, [&] {
    forEachPoint(ArrayRef(reductions).drop_back(), partial, [&] {
      body.evaluateShared();
      body.forEachVector(width.like(0), width, partial, [&] {
        Expr old = partial[0];
        body.evaluate(partial);
        partial[0] = body.whereActive(partial[0], old);
      });
    });
  });
  Value total = vector::ReductionOp::create(
      b, *cpu::VectorBody::findCombiner(op), partial[0], loadOutputs()[0]);
  storeOutputs({Expr(b, total)});
}

/// Computes the element at the current point, reducing in registers.
void TaskEmitter::emitElement() {
  if (reducesInVectors())
    return emitVectorReduction();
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

/// Each lane computes one element of the row.
void TaskEmitter::emitVectorRow(Expr begin, Expr end) {
  cpu::VectorBody body(b, op, parallels.back(), *simd, point);
  if (reductions.empty())
    body.evaluateShared();
  body.forEachVector(begin, end, {}, [&] {
    Exprs outputs;
    for (OpOperand &init : op.getDpsInitsMutable())
      outputs.push_back(body.load(init));
    forEachPoint(reductions, outputs, [&] {
      if (!reductions.empty())
        body.evaluateShared();
      body.evaluate(outputs);
    });
    for (auto [output, init] :
         llvm::zip_equal(outputs, op.getDpsInitsMutable()))
      body.store(output, init);
  });
}

/// Computes part of a row, with the innermost loop running along memory.
void TaskEmitter::emitRow(Expr begin, Expr end) {
  if (canVectorize(parallels.back()) &&
      (!reducesInVectors() || reducesAcrossRows()))
    return emitVectorRow(begin, end);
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
  Expr depth = max(countPoints(reductions), 1);
  Expr length = cpu::roundUp(max(kTaskWork / depth, 1), kRunAlignment);
  Expr width = sizes[parallels.back()];
  Expr rows = countPoints(ArrayRef(parallels).drop_back());

  // A task takes several whole rows, or one piece of a long one.
  Expr pieces = ceilDiv(width, length);
  Expr height = max(length / max(width, 1), 1);
  Expr task = enterTasks(ceilDiv(rows, height) * pieces);
  Expr firstRow = task / pieces * height;
  Expr begin = task % pieces * length;
  Expr end = min(begin + length, width);
  forLoop(b, firstRow, min(firstRow + height, rows), 1, {}, [&](Expr row) {
    setPoint(ArrayRef(parallels).drop_back(), row);
    emitRow(begin, end);
  });
}

Expr TaskEmitter::countRows(size_t depth) {
  return countPoints(ArrayRef(parallels).take_front(depth));
}

Expr TaskEmitter::countWorkPerRow(size_t depth) {
  Expr elements = countPoints(ArrayRef(parallels).drop_front(depth));
  return elements * countPoints(reductions);
}

void TaskEmitter::emitGroupRow(size_t depth, Expr row) {
  setPoint(ArrayRef(parallels).take_front(depth), row);
  if (parallels.size() == depth)
    return emitElement();
  Expr width = sizes[parallels.back()];
  ifThen(width > 0, {}, [&] { emitRow(width.like(0), width); });
}

} // namespace

void replaceWithElementTasks(linalg::LinalgOp op) {
  Builder b(op.getLoc(), op);
  TaskEmitter(b, op, std::nullopt).emitElementTasks();
  op->erase();
}

void replaceWithRunTasks(linalg::LinalgOp op, std::optional<cpu::Simd> simd) {
  Builder b(op.getLoc(), op);
  TaskEmitter(b, op, simd).emitRunTasks();
  op->erase();
}

void replaceWithRowTasks(const RowGroup &group, const cpu::Simd &simd) {
  Builder b(group.ops.back()->getLoc(), group.ops.back());
  SmallVector<TaskEmitter, 0> emitters;
  Expr work = indexConstant(b, 1);
  for (linalg::LinalgOp op : group.ops)
    work =
        work + emitters.emplace_back(b, op, simd).countWorkPerRow(group.depth);
  Expr rows = emitters.front().countRows(group.depth);
  Expr height = max(kTaskWork / work, 1);
  Expr firstRow = enterTasks(ceilDiv(rows, height)) * height;
  Expr endRow = min(firstRow + height, rows);
  // Op by op, so that one row's reduction overlaps with the next row's.
  for (TaskEmitter &emitter : emitters)
    forLoop(b, firstRow, endRow, 1, {},
            [&](Expr row) { emitter.emitGroupRow(group.depth, row); });
  for (linalg::LinalgOp op : group.ops)
    op->erase();
}

} // namespace attn
