// A task carries one state along a sequence. When there are too few states to
// keep the machine busy, each sequence is cut into segments, in three steps:
//
//   1. each segment but the last sums its own keys into a state,
//   2. a scan adds to each of those the decayed state before it,
//   3. each segment runs again from the state before it, now with its queries.

#include "dialect/MapTensors.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Tensors.h"
#include "lib/Emit/Strided.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Tiling/StoreRows.h"
#include "lib/Tiling/Tiler.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
namespace {

/// What one task works on.
struct Place {
  Exprs batch;
  Expr column, segment;
};

/// A state in memory, and whether it is used.
struct State {
  Value matrix;
  Expr exists;
};

class RetentionTiler {
public:
  RetentionTiler(RetentionOp op, const ChunkShape &shape, const Tasks &tasks);

  void run();

private:
  void planSegments();
  Expr beginOf(Expr segment) const;
  Expr endOf(Expr segment) const;

  void forEachPlace(Expr count, function_ref<void(const Place &)> body);
  Value matrixOf(Value operand, const Place &place, bool isSliced);
  State givenState(Value states, const Place &place, Expr exists);
  State carriedState(const Place &place, Expr segment, Expr exists);
  void emitChunks(const Place &place, unsigned chunk, bool hasOutput,
                  const State &from, const State &to);
  void emitScan();
  void emitSegments();
  void emitOneToken();

  RetentionOp op;
  ChunkShape shape;
  Tasks tasks;
  Builder b;
  Value query, key, value, output, finalState;
  /// The batch sizes.
  Exprs batch;
  Expr queries, keys, width, offset;
  /// Segments of `length` positions from `first` on cover the keys. If queries
  /// lie beyond those, they make one more segment.
  Expr first, length, keySegments, segments;
  /// [batch…, segment, dk, dv]: the state after each segment but the last.
  Value carries;
};

} // namespace

RetentionTiler::RetentionTiler(RetentionOp op, const ChunkShape &shape,
                               const Tasks &tasks)
    : op(op), shape(shape), tasks(tasks), b(op.getLoc(), op),
      query(applyLayout(b, op.getQuery(), op.getQueryLayout())),
      key(applyLayout(b, op.getKey(), op.getKeyLayout())),
      value(applyLayout(b, op.getValue(), op.getValueLayout())),
      output(applyLayout(b, op.getOutputs()[0], op.getOutputLayout())),
      finalState(op.getOutputs().size() == 2 ? op.getOutputs()[1] : Value()),
      batch(sizesOf(b, output)), keys(sizeOf(b, {key, kRows})) {
  batch.pop_back();
  queries = batch.pop_back_val();
  width = sizeOf(b, {value, kColumns}) / shape.slices;
  offset = max(Expr(b, op.getOffset()), -queries);
}

void RetentionTiler::planSegments() {
  Expr states = indexConstant(b, shape.slices);
  for (Expr size : batch)
    states = states * size;
  first = min(offset, 0);
  Expr positions = max(keys - first, 1);
  Expr wanted = clamp(tasks.recurrenceTasks / max(states, 1), 1,
                      positions / tasks.shortestSegment);
  length = ceilDiv(positions, wanted * shape.chunk) * shape.chunk;
  keySegments = ceilDiv(positions, length);
  segments = keySegments + (queries + offset > keys).toIndex();

  Exprs sizes = batch;
  sizes.append(
      {segments - 1, sizeOf(b, {key, kColumns}), sizeOf(b, {value, kColumns})});
  carries = allocateFloats(sizes);
}

Expr RetentionTiler::beginOf(Expr segment) const {
  return min(first + segment * length, keys);
}

Expr RetentionTiler::endOf(Expr segment) const {
  Expr ofKeys = beginOf(segment + 1);
  Expr hasKeys = segment < keySegments;
  return select(hasKeys, ofKeys, queries + offset);
}

/// Makes a task of each of the first `count` segments of each state.
void RetentionTiler::forEachPlace(Expr count,
                                  function_ref<void(const Place &)> body) {
  Exprs counts = batch;
  counts.append({count, indexConstant(b, shape.slices)});
  forEachTask(product(counts), [&](Expr task) {
    Place place = {delinearize(task, counts)};
    place.column = place.batch.pop_back_val() * width;
    place.segment = place.batch.pop_back_val();
    body(place);
  });
}

/// The matrix of `operand` that serves `place`.
Value RetentionTiler::matrixOf(Value operand, const Place &place,
                               bool isSliced) {
  auto type = cast<MemRefType>(operand.getType());
  Exprs own = sizesOf(b, operand), offsets;
  size_t rank = own.size() - 2;
  for (size_t i = 0; i < rank; ++i) {
    size_t position = place.batch.size() - rank + i;
    Expr sharers =
        operand == carries ? own[i].like(1) : batch[position] / own[i];
    offsets.push_back(place.batch[position] / sharers);
  }
  Expr zero = indexConstant(b, 0);
  offsets.append({zero, isSliced ? place.column : zero});
  SmallVector<OpFoldResult> ones(own.size(), b.getIndexAttr(1)), sizes = ones;
  sizes[rank] = getAsOpFoldResult(own[rank].value());
  sizes.back() = getAsOpFoldResult((isSliced ? width : own.back()).value());

  auto staticOf = [](OpFoldResult size) {
    return getConstantIntValue(size).value_or(ShapedType::kDynamic);
  };
  SmallVector<int64_t> strides = type.getStridesAndOffset().first;
  auto matrix = MemRefType::get(
      {staticOf(sizes[rank]), staticOf(sizes.back())}, type.getElementType(),
      b.getAttr<StridedLayoutAttr>(ShapedType::kDynamic,
                                   ArrayRef(strides).take_back(2)));
  Strided memory(b, operand);
  SmallVector<OpFoldResult> steps;
  for (auto [known, stride] : llvm::zip(strides, memory.strides))
    steps.push_back(ShapedType::isStatic(known)
                        ? OpFoldResult(b.getIndexAttr(known))
                        : stride.value());
  return memref::ReinterpretCastOp::create(
      b, matrix, memory.base, OpFoldResult(memory.offsetOf(offsets).value()),
      ArrayRef(sizes).take_back(2), ArrayRef(steps).take_back(2));
}

State RetentionTiler::carriedState(const Place &place, Expr segment,
                                   Expr exists) {
  Place own = place;
  own.batch.push_back(segment);
  return {matrixOf(carries, own, /*isSliced=*/true), exists};
}

/// One of the op's own states, which it may lack.
State RetentionTiler::givenState(Value states, const Place &place,
                                 Expr exists) {
  if (!states)
    return carriedState(place, place.segment, exists.like(0));
  return {matrixOf(states, place, /*isSliced=*/true), exists};
}

/// The one of two states that exists.
static State either(Builder &b, const State &lhs, const State &rhs) {
  if (rhs.exists.asConstant() == 0)
    return lhs;
  auto type = cast<MemRefType>(lhs.matrix.getType());
  constexpr int64_t any = ShapedType::kDynamic;
  type = MemRefType::get(type.getShape(), type.getElementType(),
                         b.getAttr<StridedLayoutAttr>(any, ArrayRef{any, any}));
  Expr left(b, b.createOrFold<memref::CastOp>(type, lhs.matrix));
  Expr right(b, b.createOrFold<memref::CastOp>(type, rhs.matrix));
  Value matrix = select(lhs.exists, left, right);
  return {matrix, lhs.exists | rhs.exists};
}

void RetentionTiler::emitChunks(const Place &place, unsigned chunk,
                                bool hasOutput, const State &from,
                                const State &to) {
  Value q = matrixOf(query, place, /*isSliced=*/false);
  Value k = matrixOf(key, place, /*isSliced=*/false);
  Value v = matrixOf(value, place, /*isSliced=*/true);
  Value o = hasOutput ? matrixOf(output, place, /*isSliced=*/true) : Value();
  Expr begin = beginOf(place.segment), end = endOf(place.segment);
  Exprs origin = place.batch;
  origin.push_back(place.column);
  auto chunks = ChunksOp::create(
      b, q, k, v, o, from.matrix, from.exists, to.matrix, to.exists, begin, end,
      offset, unwrap(origin), op.getCaptures(),
      hasOutput ? ValueRange(op.getEpilogueCaptures()) : ValueRange(),
      op.getScale(), chunk);
  IRMapping values;
  op.getDecay().cloneInto(&chunks.getDecay(), values);
  if (hasOutput)
    op.getEpilogue().cloneInto(&chunks.getEpilogue(), values);
}

/// A light task takes one element of a state, and any other takes all.
void RetentionTiler::emitScan() {
  Exprs extents = {sizeOf(b, {carries, kRows}), sizeOf(b, {carries, kColumns})};
  Exprs counts = batch;
  if (tasks.areLight)
    counts.append(extents);
  counts.push_back((segments > 2).toIndex());
  forEachTask(product(counts), [&](Expr task) {
    Exprs own = delinearize(task, counts);
    ArrayRef<Expr> matrix = ArrayRef(own).take_front(batch.size());
    forLoop(b, 1, segments - 1, 1, {}, [&](Expr segment) {
      Expr age = endOf(segment);
      age = age - beginOf(segment);
      Expr factor = inlineDecay(op.getDecay(), op.getCaptures(), matrix, age);
      auto add = [&](Expr row, Expr column) {
        Exprs at(matrix);
        at.append({segment - 1, row, column});
        Expr before = load(carries, at);
        at[matrix.size()] = segment;
        store(fma(before, factor, load(carries, at)), carries, at);
      };
      if (tasks.areLight)
        return add(own[matrix.size()], own[matrix.size() + 1]);
      forLoop(b, 0, extents[0], 1, {}, [&](Expr row) {
        forLoop(b, 0, extents[1], 1, {},
                [&](Expr column) { add(row, column); });
      });
    });
  });
}

void RetentionTiler::emitSegments() {
  if (segments.asConstant() != 1) {
    forEachPlace(segments - 1, [&](const Place &place) {
      Expr isFirst = equal(place.segment, 0);
      State from = givenState(op.getState(), place, isFirst);
      emitChunks(place, shape.chunk, /*hasOutput=*/false, from,
                 carriedState(place, place.segment, isFirst.like(1)));
    });
    emitScan();
  }
  forEachPlace(segments, [&](const Place &place) {
    Expr isFirst = equal(place.segment, 0);
    State from = carriedState(place, max(place.segment - 1, 0), !isFirst);
    from = either(b, from, givenState(op.getState(), place, isFirst));
    Expr endsKeys = equal(place.segment, keySegments - 1);
    emitChunks(place, shape.chunk, /*hasOutput=*/true, from,
               givenState(finalState, place, endsKeys));
  });
}

void RetentionTiler::emitOneToken() {
  forEachPlace(indexConstant(b, 1), [&](const Place &place) {
    Expr always = constant(b, b.getI1Type(), 1);
    State from = givenState(op.getState(), place, always);
    emitChunks(place, /*chunk=*/1, /*hasOutput=*/true, from,
               givenState(finalState, place, always));
  });
}

void RetentionTiler::run() {
  planSegments();
  // Without a state, one token is too little work to need a form of its own.
  Expr isOneToken = equal(offset, 0);
  for (Expr count : {queries, keys})
    isOneToken = isOneToken & equal(count, 1);
  if (!op.getState() && !finalState)
    isOneToken = isOneToken.like(0);
  ifThen(isOneToken, {}, [&] { emitOneToken(); }, [&] { emitSegments(); });
  op.erase();
}

LogicalResult tileRetention(RetentionOp op, const Backend &backend) {
  View key(op.getKey(), op.getKeyLayoutAttr());
  View value(op.getValue(), op.getValueLayoutAttr());
  std::optional<ChunkShape> shape =
      backend.chooseChunks({.elementType = getElementTypeOrSelf(op.getKey()),
                            .keyWidth = key[kColumns].staticSize(),
                            .valueWidth = value[kColumns].staticSize()});
  if (!shape ||
      (shape->slices > 1 && !op.getEpilogue().getOps<NormalizeOp>().empty()))
    return emitError(op.getLoc(), "the state of this retention does not fit "
                                  "the chip; fuse the graph for this target");
  RetentionTiler(op, *shape, backend.getTasks()).run();
  return success();
}

} // namespace attn
