#include "lib/Backend/CPU/Loops/RunTasks.h"

#include "lib/Backend/CPU/Loops/RowGroups.h"
#include "lib/Backend/CPU/Loops/VectorBody.h"
#include "lib/Backend/CPU/Vectors.h"
#include "lib/Lowering/Loops/LinalgTasks.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Evaluations of the op's body that make a task worth handing out.
constexpr int64_t kTaskWork = 1 << 15;
/// A run begins at a multiple of this, and so at a whole vector on any target.
constexpr int64_t kRunAlignment = 64;
/// A loop that is known to be shorter stays scalar.
constexpr int64_t kMinVectorLoop = 4;

class RunEmitter : LinalgLoops {
public:
  RunEmitter(Builder &b, linalg::LinalgOp op, std::optional<Simd> simd)
      : LinalgLoops(b, op), simd(simd) {}

  void emitRunTasks();

  /// For a RowGroup, whose rows are the first `depth` parallel dimensions.
  Expr countRows(size_t depth);
  Expr countWorkPerRow(size_t depth);
  void emitGroupRow(size_t depth, Expr row);

private:
  bool canVectorize(unsigned dim);
  bool reducesInVectors();
  bool reducesAcrossRows();
  void emitElement();
  void emitVectorReduction();
  void emitRow(Expr begin, Expr end);
  void emitVectorRow(Expr begin, Expr end);

  std::optional<Simd> simd;
};

} // namespace

bool RunEmitter::canVectorize(unsigned dim) {
  return simd && VectorBody::supports(op) &&
         sizes[dim].asConstant().value_or(kMinVectorLoop) >= kMinVectorLoop;
}

bool RunEmitter::reducesInVectors() {
  return !reductions.empty() && canVectorize(reductions.back()) &&
         VectorBody::findCombiner(op);
}

/// Each lane reduces its share of the terms, and then the lanes are combined.
void RunEmitter::emitVectorReduction() {
  VectorBody body(b, op, reductions.back(), *simd, point);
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
  Value total = vector::ReductionOp::create(b, *VectorBody::findCombiner(op),
                                            partial[0], loadOutputs()[0]);
  storeOutputs({Expr(b, total)});
}

void RunEmitter::emitElement() {
  if (reducesInVectors())
    return emitVectorReduction();
  emitScalarElement();
}

/// Whether an input's rows lie along the output's and are what is reduced, as
/// those of V are in P·V.
bool RunEmitter::reducesAcrossRows() {
  return llvm::any_of(op.getDpsInputOperands(), [&](OpOperand *input) {
    AffineMap map = op.getMatchingIndexingMap(input);
    return map.getNumResults() > 0 &&
           map.getResults().back().isFunctionOfDim(parallels.back()) &&
           llvm::any_of(reductions,
                        [&](unsigned dim) { return map.isFunctionOfDim(dim); });
  });
}

/// Each lane computes one element of the row.
void RunEmitter::emitVectorRow(Expr begin, Expr end) {
  VectorBody body(b, op, parallels.back(), *simd, point);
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
void RunEmitter::emitRow(Expr begin, Expr end) {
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

void RunEmitter::emitRunTasks() {
  if (parallels.empty()) {
    enterTasks(indexConstant(b, 1));
    return emitElement();
  }
  Expr depth = max(countPoints(reductions), 1);
  Expr length = roundUp(max(kTaskWork / depth, 1), kRunAlignment);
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

Expr RunEmitter::countRows(size_t depth) {
  return countPoints(ArrayRef(parallels).take_front(depth));
}

Expr RunEmitter::countWorkPerRow(size_t depth) {
  Expr elements = countPoints(ArrayRef(parallels).drop_front(depth));
  return elements * countPoints(reductions);
}

void RunEmitter::emitGroupRow(size_t depth, Expr row) {
  setPoint(ArrayRef(parallels).take_front(depth), row);
  if (parallels.size() == depth)
    return emitElement();
  Expr width = sizes[parallels.back()];
  ifThen(width > 0, {}, [&] { emitRow(width.like(0), width); });
}

/// A task takes a few rows through all the ops of the group.
static void replaceWithRowTasks(const RowGroup &group, const Simd &simd) {
  Builder b(group.ops.back()->getLoc(), group.ops.back());
  SmallVector<RunEmitter, 0> emitters;
  Expr work = indexConstant(b, 1);
  for (linalg::LinalgOp op : group.ops)
    work =
        work + emitters.emplace_back(b, op, simd).countWorkPerRow(group.depth);
  Expr rows = emitters.front().countRows(group.depth);
  Expr height = max(kTaskWork / work, 1);
  Expr firstRow = enterTasks(ceilDiv(rows, height)) * height;
  Expr endRow = min(firstRow + height, rows);
  // Op by op, so that one row's reduction overlaps with the next row's.
  for (RunEmitter &emitter : emitters)
    forLoop(b, firstRow, endRow, 1, {},
            [&](Expr row) { emitter.emitGroupRow(group.depth, row); });
  for (linalg::LinalgOp op : group.ops)
    op->erase();
}

static void distributeRowGroups(func::FuncOp function, const Simd &simd) {
  DenseSet<Operation *> replaced;
  for (linalg::LinalgOp op : findHostOps(function)) {
    if (replaced.contains(op))
      continue;
    RowGroup group = findRowGroup(op);
    if (group.ops.size() == 1)
      continue;
    replaced.insert_range(group.ops);
    replaceWithRowTasks(group, simd);
  }
}

void replaceWithRunTasks(func::FuncOp function, std::optional<Simd> simd) {
  if (simd)
    distributeRowGroups(function, *simd);
  for (linalg::LinalgOp op : findHostOps(function)) {
    Builder b(op.getLoc(), op);
    RunEmitter(b, op, simd).emitRunTasks();
    op->erase();
  }
}

} // namespace attn::cpu
