// Writing rows into a cache. The labels are Spec.md's.

#include "dialect/AppendOp.h"

#include "dialect/MapTensors.h"
#include "dialect/Marks.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

/// C4. Whether there is room depends on the table, and is checked apart.
static LogicalResult statePagedShapes(AppendOp op, ShapeFacts &facts) {
  Value rows = op.getRows(), cache = op.getCache(), table = op.getTable();
  Value at = op.getPositions();
  auto refuse = [&] {
    return op.emitOpError()
           << "cannot write " << toString(shapeOf(rows)) << " into pages of "
           << toString(shapeOf(cache)) << ": ";
  };
  if (rankOf(rows) != 4 || rankOf(cache) != 4 ||
      !facts.equal({rows, kHeads}, {cache, kHeads}) ||
      !facts.equal({rows, kColumns}, {cache, kColumns}))
    return refuse() << "both need four dimensions, and the same heads and d";
  if (rankOf(table) != 2 || !facts.equal({rows, 0}, {table, 0}))
    return refuse() << "the table's " << toString(shapeOf(table))
                    << " is not [batch, n]";
  if (rankOf(at) > 1 || !facts.leads(at, rankOf(at), rows))
    return refuse() << "the positions' " << toString(shapeOf(at))
                    << " is not [batch]";
  return facts.give(formulasOf(cache));
}

LogicalResult AppendOp::stateShapes(ShapeFacts &facts) {
  if (getTable())
    return statePagedShapes(*this, facts);
  Value rows = getRows(), cache = getCache(), at = getPositions();
  auto refuse = [&] {
    return emitOpError() << "cannot write " << toString(shapeOf(rows))
                         << " into " << toString(shapeOf(cache)) << ": ";
  };
  // C1
  int64_t rank = rankOf(cache);
  if (rank < 2 || rankOf(rows) != rank ||
      !facts.equalLeading(rows, cache, rank - 2) ||
      !facts.equal({rows, kColumns}, {cache, kColumns}))
    return refuse() << "only their numbers of rows may differ";
  // C3
  if (!facts.leads(at, rankOf(at), cache))
    return refuse() << "the positions' " << toString(shapeOf(at))
                    << " does not match the batch";
  // C2. A tensor's positions are data, which is checked apart.
  Extent capacity(cache, kRows), count(rows, kRows);
  if (ShapedType::isStatic(capacity.staticSize()) &&
      count.staticSize() > capacity.staticSize())
    return refuse() << "the cache is too short";
  if (SizeChecks *checks = facts.checks) {
    Builder &b = checks->b;
    Expr first = at.getType().isIndex() ? Expr(b, at) : indexConstant(b, 0);
    Exprs sizes = {sizeOf(b, capacity), sizeOf(b, count), first};
    checks->require(SizeChecks::isWithin(first, 0, sizes[0] - sizes[1]),
                    checks->describe(capacity) +
                        " is {}, which has no room for {} rows from {} on",
                    sizes);
  }
  return facts.give(formulasOf(cache));
}

/// `read` runs only if `condition` holds.
static Expr readIf(Expr condition, function_ref<Expr()> read, Expr otherwise) {
  Builder &b = condition.builder();
  auto branch = scf::IfOp::create(
      b, condition.value(),
      [&](OpBuilder &, Location) { scf::YieldOp::create(b, read().value()); },
      [&](OpBuilder &, Location) {
        scf::YieldOp::create(b, otherwise.value());
      });
  return {b, branch.getResult(0)};
}

/// Chooses each element of the whole cache, which needs no scatter.
static Value selectRows(Builder &b, AppendOp op) {
  Expr count = sizeOf(b, {op.getRows(), kRows});
  return mapTensors(
      b, whole(op.getPositions()), whole(op.getCache()), [&](Elements x) {
        Exprs point = getPoint(b, op.getCache());
        Expr &row = atRows(point);
        row = row - x[0].toIndex();
        Expr hasBegun = row >= 0;
        return readIf(
            hasBegun & (row < count),
            [&] { return extract(b, op.getRows(), point); }, x[1]);
      });
}

PagedRow findPagedRow(Value table, Value cache, Expr sequence, Expr token) {
  Builder &b = token.builder();
  Expr pageSize = sizeOf(b, {cache, kRows});
  Expr isListed = token >= 0;
  isListed = isListed & (token < sizeOf(b, {table, 1}) * pageSize);
  Expr divisor = max(pageSize, 1);
  auto readPage = [&] {
    Exprs entry = {sequence, token / divisor};
    bool isTensor = isa<TensorType>(table.getType());
    return (isTensor ? extract(b, table, entry) : load(table, entry)).toIndex();
  };
  Expr page = readIf(isListed, readPage, indexConstant(b, -1));
  Expr exists = page >= 0;
  exists = exists & (page < sizeOf(b, {cache, 0}));
  return {select(exists, page, -1), token % divisor};
}

Value findNewRows(Builder &b, AppendOp op) {
  Value cache = op.getCache();
  Expr count = sizeOf(b, {op.getRows(), kRows});
  Expr pageSize = sizeOf(b, {cache, kRows});
  auto noneAlong = [&](Value model) {
    return fillAlong(b, model, {0, 2}, b.getIndexType(), -1).operand;
  };
  Value places =
      mapTensors(b, whole(op.getPositions()), whole(noneAlong(op.getRows())),
                 [&](Elements x) {
                   Expr token = loopIndex(b, 1) + x[0].toIndex();
                   auto [page, row] = findPagedRow(op.getTable(), cache,
                                                   loopIndex(b, 0), token);
                   return select(page < 0, x[1], page * pageSize + row);
                 });
  return mapTensors(b, Indexed(places, {2, 3}), whole(noneAlong(cache)),
                    [&](Elements x) {
                      Expr place = loopIndex(b, 0) * pageSize;
                      Expr isHere = equal(x[0], place + loopIndex(b, 1));
                      Expr first = loopIndex(b, 2) * count;
                      return select(isHere, first + loopIndex(b, 3), x[1]);
                    });
}

static Value selectPagedRows(Builder &b, AppendOp op) {
  Expr count = sizeOf(b, {op.getRows(), kRows});
  Indexed newRows(findNewRows(b, op), {0, 2});
  return mapTensors(b, newRows, whole(op.getCache()), [&](Elements x) {
    Exprs point = getPoint(b, op.getCache());
    auto read = [&] {
      point[0] = x[0] / count;
      atRows(point) = x[0] % count;
      return extract(b, op.getRows(), point);
    };
    return readIf(x[0] >= 0, read, x[1]);
  });
}

/// An argument is read-only. This copy goes straight to the result's buffer,
/// and is skipped when the caller makes that the argument's.
Value makeCacheWritable(Builder &b, Value cache) {
  if (!isa<BlockArgument>(cache) ||
      !isa<FunctionOpInterface>(cache.getParentBlock()->getParentOp()))
    return cache;
  auto copy = linalg::CopyOp::create(b, cache, createEmptyLike(b, cache));
  copy->setAttr(kCacheAttr, b.getUnitAttr());
  return copy.getResult(0);
}

/// In a kernel, one with pages or with a position for each sequence stays an
/// attn.append, since linalg has no scatter on tensors. attn-bufferize lowers
/// that.
SmallVector<Value> AppendOp::decompose(Builder &b) {
  bool isKernel =
      (*this)->getParentOfType<ModuleOp>()->hasAttr(kStandaloneAttr);
  Value cache = isKernel ? makeCacheWritable(b, getCache()) : getCache();
  if (getTable() || !getPositions().getType().isIndex()) {
    if (!isKernel)
      return {(getTable() ? selectPagedRows : selectRows)(b, *this)};
    return {AppendOp::create(b, getRows(), cache, getPositions(), getTable())};
  }

  int64_t rank = getType().getRank();
  SmallVector<OpFoldResult> offsets(rank, b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(rank, b.getIndexAttr(1));
  offsets[rank - 2] = getPositions();
  return {tensor::InsertSliceOp::create(
      b, getRows(), cache, offsets,
      tensor::getMixedSizes(b, b.getLoc(), getRows()), strides)};
}

} // namespace attn
