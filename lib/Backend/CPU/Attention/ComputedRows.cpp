#include "lib/Backend/CPU/Attention/ComputedRows.h"

#include "dialect/Loads.h"
#include "lib/Backend/CPU/LookUp.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn::cpu {

/// In vectors.
constexpr int64_t mostUnrolled = 80;

static int64_t bytesOf(Type element) {
  if (element.isIndex())
    return sizeof(int64_t);
  return llvm::divideCeil(element.getIntOrFloatBitWidth(), 8);
}

std::optional<ComputedRows> ComputedRows::of(const Task &task,
                                             unsigned operand) {
  if (!LoadRegions(task.op).getLoad(operand))
    return std::nullopt;
  return ComputedRows(task, operand);
}

ComputedRows::ComputedRows(const Task &task, unsigned operand)
    : task(&task), operand(operand), lookUp(chooseLookUp(task.op, task.simd)) {
  const Operands &operands = task.operands;
  const Strided &matrix = operand == kKey ? operands.key : operands.value;
  width = matrix.sizes.back();
  batch = operands.batchIn(matrix, operands.origin);
}

Exprs ComputedRows::pointOf(Expr key) const {
  Exprs point = batch;
  // With its sign known, LLVM drops half of each clamp.
  point.append({key & INT32_MAX, key.like(0)});
  return point;
}

LoadLine ComputedRows::lineOf(Expr key) const {
  return {task->op, operand, pointOf(key), unsigned(batch.size() + 1)};
}

/// LLVM loads one f16 into part of a register, and so waits for whatever that
/// held before, such as a sum. A broadcast does not.
static void broadcastBeforeWidening(Operation *op) {
  op->walk([](vector::BroadcastOp spread) {
    auto widen = spread.getSource().getDefiningOp<arith::ExtFOp>();
    if (!widen || !widen.getIn().getType().isF16())
      return;
    Builder b(spread.getLoc(), spread);
    Expr halves = Expr(b, widen.getIn()).shapedAs(spread.getType());
    spread.replaceAllUsesWith(halves.to(widen.getType()).value());
  });
}

Expr ComputedRows::load(const LoadLine &line, Expr column, int64_t multiple,
                        int64_t skip, int64_t step) const {
  int64_t lanes = task->simd.lanes;
  Operation *before = indexConstant(task->b, 0).value().getDefiningOp();
  Expr elements = line.emit({column, lanes, multiple, isKnownContiguous, skip,
                             step, isKnownContiguous ? lookUp : nullptr});
  for (Operation &op :
       llvm::make_range(before->getIterator(), task->b.getInsertionPoint()))
    broadcastBeforeWidening(&op);
  if ((width % lanes).asConstant() == 0)
    return elements;
  Expr columns = laneNumbers(task->b, lanes) * step + (column + skip).toI32();
  return select(columns < width.toI32(), elements, 0);
}

ComputedRows ComputedRows::assumeContiguous() const {
  ComputedRows contiguous = *this;
  contiguous.isKnownContiguous = true;
  return contiguous;
}

void ComputedRows::branchOnStride(
    Expr key, const Carried &carried,
    function_ref<void(const ComputedRows &)> body) const {
  ifThen(
      isContiguous(key), carried, [&] { body(assumeContiguous()); },
      [&] { body(*this); });
}

void ComputedRows::forEachColumn(int64_t count, const Carried &carried,
                                 function_ref<void(Expr)> body) const {
  std::optional<int64_t> known = width.asConstant();
  if (!known || *known > mostUnrolled * task->simd.lanes || !isKnownContiguous)
    return forLoop(task->b, 0, width, count, carried, body);
  for (int64_t column = 0; column < *known; column += count)
    body(width.like(column));
}

bool ComputedRows::sharesWordsInPairs() const {
  // There may be no key to read.
  Block unused;
  OpBuilder::InsertionGuard guard(task->b);
  task->b.setInsertionPointToEnd(&unused);
  return lineOf(i32Constant(task->b, 0)).sharesWordsInPairs();
}

SmallVector<ComputedRows::Source> ComputedRows::listSources() const {
  Region &region = *LoadRegions(task->op).getLoad(operand);
  DenseSet<Value> ofKey = {region.getArgument(batch.size())};
  DenseSet<Value> ofColumn = {region.getArgument(batch.size() + 1)}, ofData;
  DenseSet<Value> tables;
  SmallVector<Source> sources;
  for (Operation &op : region.front()) {
    for (DenseSet<Value> *set : {&ofKey, &ofColumn, &ofData})
      if (llvm::any_of(op.getOperands(),
                       [&](Value value) { return set->contains(value); }))
        set->insert_range(op.getResults());
    auto read = dyn_cast<ReadOp>(op);
    if (!read || !ofKey.contains(read))
      continue;
    bool isIndirect = !ofData.insert(read).second;
    if (!tables.insert(read.getTable()).second)
      continue;
    auto capture = cast<BlockArgument>(read.getTable()).getArgNumber();
    Strided table(task->b, task->op.getCaptures()[capture - batch.size() - 2]);
    Expr elements = width.like(1);
    for (auto [index, size] : llvm::zip(read.getIndices(), table.sizes))
      if (ofColumn.contains(index))
        elements = elements * size;
    // Scales may lie among the numbers, but much more than that is other data.
    elements = select(elements < 2 * width, elements, width);
    sources.push_back({read, elements * bytesOf(read.getType()), isIndirect});
  }
  return sources;
}

Expr ComputedRows::addressOf(const Source &source, Expr key) const {
  auto [table, offset] = locateRead(task->op, source.read, pointOf(key));
  Expr base(task->b, memref::ExtractAlignedPointerAsIndexOp::create(
                         task->b, table.base));
  return (base + offset * bytesOf(table.elementType)).toI64();
}

} // namespace attn::cpu
