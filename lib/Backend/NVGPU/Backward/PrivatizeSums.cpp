// Any number of warps may add to one element of a captured table's gradient,
// and atomics would add in another order on each run. So each attn.accumulate
// gets a buffer in which no two warps meet, and later loops sum that in a fixed
// order. The buffer has the batch dimensions, and then:
//
//   If the indices vary with   Example              It has
//   no key                     a slope, a scale     an element for each query
//   no query                   a gate on the keys   an element for each key
//   key − query alone          T5's table           a table for each 16 queries
//   anything else              a dense bias         an element for each pair

#include "attn/Passes.h"
#include "dialect/GradientOps.h"
#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Backend/Shared/Dependences.h"
#include "lib/Emit/Regions.h"
#include "lib/Emit/Strided.h"
#include "lib/Emit/Tasks.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_PRIVATIZESUMSPASS
#include "attn/Passes.h.inc"

namespace {

/// A warp owns whole multiples of this many queries.
constexpr int64_t warpRows = 16;

/// A buffer of terms, each of which belongs to one element of a sum.
struct Terms {
  Value buffer;
  Exprs sizes;
  /// For each dimension, the dimension of the sum whose index it is, but for
  /// clamping; or −1.
  SmallVector<int64_t> indexes;
};

class Privatizer {
public:
  explicit Privatizer(AttentionBackwardOp op);
  void run();

private:
  Terms redirect(AccumulateOp accumulate, Value sum);
  Value addBuffer(AccumulateOp beside, Value term, ArrayRef<Value> axes,
                  ArrayRef<Expr> sizes);
  Terms scatter(const Terms &terms, Value sum,
                function_ref<Exprs(ArrayRef<Expr> at)> computeIndices);
  void gather(ArrayRef<Terms> parts, Value sum);

  AttentionBackwardOp op;
  /// Before the op, and after it.
  Builder before, b;
  Region &region;
  Dependences dependences;
  SmallVector<Value> coordinates, buffers;
  /// The size of the score matrix along each coordinate.
  Exprs extents;
};

} // namespace

static Value allocate(Builder &b, ArrayRef<Expr> sizes) {
  return memref::AllocOp::create(b, getAsOpFoldResult(unwrap(sizes)),
                                 b.getF32Type());
}

Privatizer::Privatizer(AttentionBackwardOp op)
    : op(op), before(op.getLoc(), op), b(before), region(op.getDerivative()),
      dependences(region, op.getRank(), op.getCaptures().size()),
      coordinates(region.getArguments()
                      .drop_back(op.getCaptures().size())
                      .take_back(op.getRank())) {
  extents =
      sizesOf(b, applyLayout(b, op.getOutputGradient(), op.getOutputLayout()));
  extents.back() =
      sizeOf(b, {applyLayout(b, op.getKey(), op.getKeyLayout()), kRows});
  b.setInsertionPointAfter(op);
}

/// A new sum, which takes `term` at `axes`.
Value Privatizer::addBuffer(AccumulateOp beside, Value term,
                            ArrayRef<Value> axes, ArrayRef<Expr> sizes) {
  OpBuilder inside(beside);
  AccumulateOp::create(inside, beside.getLoc(), term, buffers.size(), axes);
  return buffers.emplace_back(allocate(before, sizes));
}

/// Replaces `accumulate`. Returns terms whose dimensions say where they belong.
Terms Privatizer::redirect(AccumulateOp accumulate, Value sum) {
  Builder inside(accumulate.getLoc(), accumulate);
  SmallVector<Value> indices(accumulate.getIndices());
  bool byQuery = false, byKey = false, byScore = false, onDiagonals = true;
  for (Value index : indices) {
    Dependence own = dependences.of(index);
    byQuery |= own.query;
    byKey |= own.key;
    byScore |= own.score;
    onDiagonals &= own.isOnDiagonals();
  }

  SmallVector<Value> axes(batchOf(coordinates));
  Terms terms = {.sizes = Exprs(batchOf(extents))};
  auto addAxis = [&](Value axis, Expr size) {
    axes.push_back(axis);
    terms.sizes.push_back(size);
  };
  if (byQuery && byKey && onDiagonals && !byScore) {
    addAxis(Expr(inside, atRows(coordinates)) / warpRows,
            ceilDiv(Expr(before, atRows(extents)), warpRows));
    for (auto [index, size] : llvm::zip(indices, sizesOf(before, sum)))
      if (dependences.of(index).key || dependences.of(index).query)
        addAxis(index, size);
  } else {
    if (byQuery || !byKey || byScore)
      addAxis(atRows(coordinates), atRows(extents));
    if (byKey || byScore)
      addAxis(atColumns(coordinates), atColumns(extents));
  }
  terms.buffer = addBuffer(accumulate, accumulate.getTerm(), axes, terms.sizes);
  terms.sizes = wrap(b, unwrap(terms.sizes));

  // An index that depends on a score cannot be computed again, and is stored.
  SmallVector<std::pair<Value, Value>> stored;
  for (Value index : indices)
    if (dependences.of(index).score) {
      Expr exact = clamp(Expr(inside, index), 0, 1 << 24).toF32();
      stored.emplace_back(index,
                          addBuffer(accumulate, exact, axes, terms.sizes));
    }
  accumulate.erase();

  for (Value axis : axes) {
    auto *found = llvm::find(indices, axis);
    terms.indexes.push_back(found == indices.end() ? -1
                                                   : found - indices.begin());
  }
  // Few terms meet in an element of a table that has all their rows.
  bool isDirect =
      llvm::is_contained(coordinates, axes.back()) && terms.indexes.back() >= 0;
  for (auto [i, size] : llvm::enumerate(shapeOf(sum)))
    isDirect &=
        size == 1 || llvm::is_contained(terms.indexes, static_cast<int64_t>(i));
  if (isDirect)
    return terms;

  return scatter(terms, sum, [&](ArrayRef<Expr> at) {
    IRMapping values;
    values.map(region.getArguments().take_back(op.getCaptures().size()),
               op.getCaptures());
    for (auto [axis, coordinate] : llvm::zip(axes, at))
      values.map(axis, coordinate.to(axis.getType()).value());
    for (auto [index, buffer] : stored)
      values.map(index, load(buffer, at).to(index.getType()).value());
    return llvm::map_to_vector<4>(indices, [&](Value index) {
      return inlineValue(b, region, index, values, readTable).toIndex();
    });
  });
}

/// Adds the terms into several copies of `sum`. A thread takes a share of the
/// terms, and has to itself a copy of the elements that those can reach.
Terms Privatizer::scatter(const Terms &terms, Value sum,
                          function_ref<Exprs(ArrayRef<Expr>)> computeIndices) {
  constexpr int64_t fewestTerms = 32, mostCopies = 1024;
  Exprs sizes = sizesOf(b, sum), owners, walked;
  for (auto [size, index] : llvm::zip(terms.sizes, terms.indexes)) {
    Expr isOwned =
        index >= 0 ? size <= sizes[index] : constant(b, b.getI1Type(), 0);
    owners.push_back(select(isOwned, size, 1));
    walked.push_back(select(isOwned, 1, size));
  }
  sizes.insert(sizes.begin(), indexConstant(b, 1));
  Expr reach = product(sizes) / max(product(owners), 1),
       count = product(walked);
  Expr copies = clamp(count / max(reach, fewestTerms), 1, mostCopies);
  sizes.front() = copies;

  Terms result = {
      allocate(b, sizes), sizes,
      llvm::to_vector(llvm::seq<int64_t>(-1, std::ssize(shapeOf(sum))))};
  linalg::FillOp::create(b, f32Constant(b, 0).value(), result.buffer);
  forEachTask(product(owners) * copies, [&](Expr task) {
    Exprs owner = delinearize(task / copies, owners);
    Expr copy = task % copies;
    forLoop(b, copy, count, copies, {}, [&](Expr position) {
      Exprs at = delinearize(position, walked);
      for (auto [coordinate, first] : llvm::zip(at, owner))
        coordinate = coordinate + first;
      Expr term = load(terms.buffer, at);
      ifThen(notEqual(term, 0), {}, [&] {
        Exprs to = {copy};
        for (auto [index, size] :
             llvm::zip(computeIndices(at), llvm::drop_begin(sizes)))
          to.push_back(clamp(index, 0, size - 1));
        store(load(result.buffer, to) + term, result.buffer, to);
      });
    });
  });
  return result;
}

/// Adds to `total` the terms that begin with the coordinates `at`, and belong
/// to `element` of a sum of `sizes`.
static void addTerms(const Terms &terms, ArrayRef<Expr> element,
                     ArrayRef<Expr> sizes, Exprs at, Expr &total) {
  if (at.size() == terms.sizes.size()) {
    total = total + load(terms.buffer, at);
    return;
  }
  Expr end = terms.sizes[at.size()], begin = end.like(0);
  if (int64_t index = terms.indexes[at.size()]; index >= 0) {
    begin = element[index];
    end = select(equal(begin + 1, sizes[index]), end, min(begin + 1, end));
  }
  forLoop(total.builder(), begin, end, 1, total, [&](Expr coordinate) {
    at.push_back(coordinate);
    addTerms(terms, element, sizes, at, total);
  });
}

void Privatizer::gather(ArrayRef<Terms> parts, Value sum) {
  Exprs sizes = sizesOf(b, sum);
  mapTensors(b, {}, whole(sum), [&](Elements old) {
    Expr total = f32Constant(b, 0);
    for (const Terms &terms : parts)
      addTerms(terms, getPoint(b, sum), sizes, {}, total);
    return total.to(old.back().type());
  });
}

void Privatizer::run() {
  SmallVector<SmallVector<Terms>> parts(op.getSums().size());
  for (AccumulateOp accumulate :
       llvm::to_vector(region.getOps<AccumulateOp>())) {
    unsigned number = accumulate.getSum();
    parts[number].push_back(redirect(accumulate, op.getSums()[number]));
  }
  for (auto [terms, sum] : llvm::zip(parts, op.getSums()))
    gather(terms, sum);
  op.getSumsMutable().assign(buffers);
}

namespace {

struct PrivatizeSums : impl::PrivatizeSumsPassBase<PrivatizeSums> {
  void runOnOperation() override {
    getOperation().walk([](AttentionBackwardOp op) {
      if (op.hasPureBufferSemantics() && !op.getDerivative().empty())
        Privatizer(op).run();
    });
  }
};

} // namespace
} // namespace attn
