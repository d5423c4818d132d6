// A task carries one state along a sequence. When a retention has too few
// states to keep the machine busy, each sequence is cut into segments, in three
// steps:
//
//   1. each segment but the last sums its own keys into a state,
//   2. a scan adds to each of those the decayed state before it,
//   3. each segment runs again from the state before it, now with its queries.

#include "dialect/MapTensors.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Tensors.h"
#include "lib/Emit/Strided.h"
#include "lib/Tiling/StoreRows.h"
#include "lib/Tiling/Tiler.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
namespace {

/// What one task works on.
struct Place {
  /// The coordinates of its state.
  Exprs batch;
  Expr column, segment;
};

/// A state in memory, and whether it is used.
struct State {
  Value matrix;
  Expr exists;
};

/// What a task takes of an operand, beyond the matrix that serves its state.
enum class Part : uint8_t { Matrix, Columns };

class RecurrenceTiler {
public:
  RecurrenceTiler(LinearAttentionOp op, const ChunkShape &shape,
                  const Tasks &tasks);

  void run();

private:
  void planSegments();
  Expr beginOf(Expr segment) const;
  Expr endOf(Expr segment) const;
  std::pair<Expr, Expr> positionsOf(const Place &place);

  void forEachPlace(Expr count, function_ref<void(const Place &)> body);
  Strided locate(Value operand, ArrayRef<Expr> point, const Place &place,
                 Part part, size_t rank);
  Value partOf(Value operand, const Place &place, Part part, size_t rank = 2);
  Value headsOf(Value operand, const Place &place, Part part);
  State givenState(Value states, const Place &place, Expr exists);
  State carriedState(const Place &place, Expr slot, Expr exists);
  void emitChunks(const Place &place, unsigned chunk, bool hasOutput,
                  const State &from, const State &to);
  void emitScan();
  void emitSegments();
  void emitOneToken();

  LinearAttentionOp op;
  ChunkShape shape;
  Tasks tasks;
  Builder b;
  Value query, key, value, gate, beta, output;
  /// The batch sizes of the states.
  Exprs batch;
  /// The heads of Q that share a state.
  Expr group;
  Expr queries, keys, width, offset;
  /// Segments of `length` positions from `first` on cover the keys. If queries
  /// lie beyond those, they make one more segment.
  Expr first, length, keySegments, segments;
  /// [batch…, segment, dk, dv]: the state before each of several segments. The
  /// first is a copy, since the last segment may overwrite the op's own.
  Value carries;
};

} // namespace

RecurrenceTiler::RecurrenceTiler(LinearAttentionOp op, const ChunkShape &shape,
                                 const Tasks &tasks)
    : op(op), shape(shape), tasks(tasks), b(op.getLoc(), op),
      group(indexConstant(b, 1)) {
  auto view = [&](Value operand, std::optional<ArrayRef<int64_t>> layout) {
    return operand ? applyLayout(b, operand, layout) : Value();
  };
  query = view(op.getQuery(), op.getQueryLayout());
  key = view(op.getKey(), op.getKeyLayout());
  value = view(op.getValue(), op.getValueLayout());
  gate = view(op.getGate(), op.getGateLayout());
  beta = view(op.getBeta(), op.getBetaLayout());
  output = view(op.getOutput(), op.getOutputLayout());

  for (Extent extent : op.getBatch())
    batch.push_back(sizeOf(b, extent));
  if (op.getGrouped()) {
    Expr heads = sizeOf(b, {value, kHeads});
    group = std::exchange(batch.back(), heads) / max(heads, 1);
  }
  if (op.getSequences())
    batch.front() = sizeOf(b, {op.getSequences(), 0}) - 1;
  keys = sizeOf(b, {key, kRows});
  queries = op.isRetention() ? sizeOf(b, {output, kRows}) : keys;
  width = sizeOf(b, {value, kColumns}) / shape.slices;
  offset = op.isRetention() ? max(Expr(b, op.getOffset()), -queries)
                            : indexConstant(b, 0);
}

void RecurrenceTiler::planSegments() {
  first = min(offset, 0);
  length = keys;
  keySegments = segments = indexConstant(b, 1);
  if (op.isRetention()) {
    Expr states = indexConstant(b, shape.slices);
    for (Expr size : batch)
      states = states * size;
    Expr positions = max(keys - first, 1);
    Expr wanted = clamp(tasks.recurrenceTasks / max(states, 1), 1,
                        positions / tasks.shortestSegment);
    length = ceilDiv(positions, wanted * shape.chunk) * shape.chunk;
    keySegments = ceilDiv(positions, length);
    segments = keySegments + (queries + offset > keys).toIndex();
  }
  Exprs sizes = batch;
  sizes.append({select(segments > 1, segments, 0), sizeOf(b, {key, kColumns}),
                sizeOf(b, {value, kColumns})});
  carries = allocateFloats(sizes);
}

Expr RecurrenceTiler::beginOf(Expr segment) const {
  return min(first + segment * length, keys);
}

Expr RecurrenceTiler::endOf(Expr segment) const {
  Expr ofKeys = beginOf(segment + 1);
  Expr hasKeys = segment < keySegments;
  return select(hasKeys, ofKeys, queries + offset);
}

/// Bad boundaries fail a check of their own, but a GPU runs on after that.
std::pair<Expr, Expr> RecurrenceTiler::positionsOf(const Place &place) {
  if (op.isRetention())
    return {beginOf(place.segment), endOf(place.segment)};
  if (!op.getSequences())
    return {first, keys};
  auto boundary = [&](Expr sequence, Term lowest) {
    return clamp(load(op.getSequences(), sequence).toIndex(), lowest, keys);
  };
  Expr begin = boundary(place.batch.front(), 0);
  return {begin, boundary(place.batch.front() + 1, begin)};
}

/// Makes a task of each of the first `count` segments of each state.
void RecurrenceTiler::forEachPlace(Expr count,
                                   function_ref<void(const Place &)> body) {
  Exprs counts = batch;
  counts.append({count, indexConstant(b, shape.slices)});
  forEachTask(product(counts), [&](Expr task) {
    Place place = {delinearize(task, counts)};
    place.column = place.batch.pop_back_val() * width;
    place.segment = place.batch.pop_back_val();
    if (count.asConstant() == 1)
      place.segment = count.like(0);
    body(place);
  });
}

/// The last `rank` dimensions of `operand`, at the point that serves `point`,
/// which is a start of the states' batch.
Strided RecurrenceTiler::locate(Value operand, ArrayRef<Expr> point,
                                const Place &place, Part part, size_t rank) {
  Strided memory(b, operand);
  // Unlike the memory's own, these fold to what the host knows.
  Exprs sizes = sizesOf(b, operand), own;
  size_t outer = sizes.size() - rank;
  for (size_t i = 0; i < outer; ++i) {
    size_t position = point.size() - outer + i;
    own.push_back(point[position] / (batch[position] / sizes[i]));
  }
  memory.offset = memory.offsetOf(own);
  memory.sizes.assign(ArrayRef(sizes).take_back(rank));
  memory.strides.erase(memory.strides.begin(), memory.strides.begin() + outer);
  if (part == Part::Columns) {
    memory.offset = memory.offset + place.column * memory.strides.back();
    memory.sizes.back() = width;
  }
  return memory;
}

static Value toMemRef(Builder &b, const Strided &memory) {
  SmallVector<OpFoldResult> sizes = getAsOpFoldResult(unwrap(memory.sizes));
  SmallVector<OpFoldResult> strides = getAsOpFoldResult(unwrap(memory.strides));
  auto type = MemRefType::get(
      decomposeMixedValues(sizes).first, memory.elementType,
      b.getAttr<StridedLayoutAttr>(ShapedType::kDynamic,
                                   decomposeMixedValues(strides).first));
  return memref::ReinterpretCastOp::create(b, type, memory.base,
                                           OpFoldResult(memory.offset.value()),
                                           sizes, strides);
}

Value RecurrenceTiler::partOf(Value operand, const Place &place, Part part,
                              size_t rank) {
  if (!operand)
    return {};
  return toMemRef(b, locate(operand, place.batch, place, part, rank));
}

/// The matrix of Q or of the output, or all those that share the state.
Value RecurrenceTiler::headsOf(Value operand, const Place &place, Part part) {
  if (!op.getGrouped())
    return partOf(operand, place, part);
  Strided heads =
      locate(operand, ArrayRef(place.batch).drop_back(), place, part, 3);
  heads.offset = heads.offsetOf(place.batch.back() * group);
  heads.sizes.front() = group;
  return toMemRef(b, heads);
}

State RecurrenceTiler::carriedState(const Place &place, Expr slot,
                                    Expr exists) {
  Strided state = locate(carries, place.batch, place, Part::Columns, 3);
  state.offset = state.offsetOf(slot);
  state.sizes.erase(state.sizes.begin());
  state.strides.erase(state.strides.begin());
  return {toMemRef(b, state), exists};
}

/// One of the op's own states, which it may lack.
State RecurrenceTiler::givenState(Value states, const Place &place,
                                  Expr exists) {
  if (!states)
    return carriedState(place, place.segment, exists.like(0));
  return {partOf(states, place, Part::Columns), exists};
}

/// The one of two states that exists.
static State either(Builder &b, const State &lhs, const State &rhs) {
  if (rhs.exists.asConstant() == 0)
    return lhs;
  if (lhs.exists.asConstant() == 0)
    return rhs;
  auto type = cast<MemRefType>(lhs.matrix.getType());
  constexpr int64_t any = ShapedType::kDynamic;
  type = MemRefType::get(type.getShape(), type.getElementType(),
                         b.getAttr<StridedLayoutAttr>(any, ArrayRef{any, any}));
  Expr left(b, b.createOrFold<memref::CastOp>(type, lhs.matrix));
  Expr right(b, b.createOrFold<memref::CastOp>(type, rhs.matrix));
  Value matrix = select(lhs.exists, left, right);
  return {matrix, lhs.exists | rhs.exists};
}

void RecurrenceTiler::emitChunks(const Place &place, unsigned chunk,
                                 bool hasOutput, const State &from,
                                 const State &to) {
  Value q = headsOf(query, place, Part::Matrix);
  Value k = partOf(key, place, Part::Matrix);
  Value v = partOf(value, place, Part::Columns);
  Value g = partOf(gate, place,
                   op.getKind().gating == Gating::ValueChannel ? Part::Columns
                                                               : Part::Matrix);
  Value rates = partOf(beta, place, Part::Matrix);
  Value o = hasOutput ? headsOf(output, place, Part::Columns) : Value();
  Value residuals = partOf(op.getResiduals(), place, Part::Columns);
  Value checkpoints = partOf(op.getCheckpoints(), place, Part::Columns, 3);
  auto [begin, end] = positionsOf(place);

  Exprs origin = place.batch;
  if (op.getGrouped())
    origin.back() = origin.back() * group;
  if (op.getSequences())
    origin.front() = indexConstant(b, 0);
  origin.push_back(place.column);
  auto chunks = ChunksOp::create(
      b, q, k, v, g, rates, o, residuals, checkpoints, from.matrix, from.exists,
      to.matrix, to.exists, begin, end, offset, unwrap(origin),
      op.getCaptures(),
      hasOutput ? ValueRange(op.getEpilogueCaptures()) : ValueRange(), chunk,
      op.getDelta(), op.getGrouped(), op.getGatesValues(), op.getQueryScale(),
      op.getKeyScale(), op.getQueryEpsilonAttr(), op.getKeyEpsilonAttr(),
      op.getEvery());
  IRMapping values;
  op.getDecay().cloneInto(&chunks.getDecay(), values);
  if (hasOutput)
    op.getEpilogue().cloneInto(&chunks.getEpilogue(), values);
}

/// A light task takes one element of a state, and any other takes all.
void RecurrenceTiler::emitScan() {
  Exprs extents = {sizeOf(b, {carries, kRows}), sizeOf(b, {carries, kColumns})};
  Exprs counts = batch;
  if (tasks.areLight)
    counts.append(extents);
  counts.push_back((segments > (op.getState() ? 1 : 2)).toIndex());
  forEachTask(product(counts), [&](Expr task) {
    Exprs own = delinearize(task, counts);
    ArrayRef<Expr> matrix = ArrayRef(own).take_front(batch.size());
    auto forEachElement = [&](function_ref<void(Expr, Expr)> body) {
      if (tasks.areLight)
        return body(own[matrix.size()], own[matrix.size() + 1]);
      forLoop(b, 0, extents[0], 1, {}, [&](Expr row) {
        forLoop(b, 0, extents[1], 1, {},
                [&](Expr column) { body(row, column); });
      });
    };
    auto at = [&](ArrayRef<Expr> inner) {
      return llvm::to_vector<4>(llvm::concat<const Expr>(matrix, inner));
    };
    if (op.getState())
      forEachElement([&](Expr row, Expr column) {
        store(load(op.getState(), at({row, column})), carries,
              at({row.like(0), row, column}));
      });
    forLoop(b, 1, segments - 1, 1, {}, [&](Expr segment) {
      Expr age = endOf(segment);
      age = age - beginOf(segment);
      Expr factor = inlineDecay(op.getDecay(), op.getCaptures(), matrix, age);
      forEachElement([&](Expr row, Expr column) {
        Expr before = load(carries, at({segment, row, column}));
        Exprs after = at({segment + 1, row, column});
        store(fma(before, factor, load(carries, after)), carries, after);
      });
    });
  });
}

void RecurrenceTiler::emitSegments() {
  if (segments.asConstant() != 1) {
    forEachPlace(segments - 1, [&](const Place &place) {
      Expr isFirst = equal(place.segment, 0);
      State from = givenState(op.getState(), place, isFirst);
      emitChunks(place, shape.chunk, /*hasOutput=*/false, from,
                 carriedState(place, place.segment + 1, isFirst.like(1)));
    });
    emitScan();
  }
  forEachPlace(segments, [&](const Place &place) {
    Expr isCarried = op.getState() ? segments > 1 : place.segment > 0;
    State from = carriedState(place, place.segment, isCarried);
    from = either(b, from, givenState(op.getState(), place, !isCarried));
    Expr endsKeys = equal(place.segment, keySegments - 1);
    emitChunks(place, shape.chunk, output != nullptr, from,
               givenState(op.getFinalState(), place, endsKeys));
  });
}

void RecurrenceTiler::emitOneToken() {
  forEachPlace(indexConstant(b, 1), [&](const Place &place) {
    Expr always = constant(b, b.getI1Type(), 1);
    State from = givenState(op.getState(), place, always);
    emitChunks(place, /*chunk=*/1, /*hasOutput=*/true, from,
               givenState(op.getFinalState(), place, always));
  });
}

void RecurrenceTiler::run() {
  planSegments();
  Expr isOneToken = equal(offset, 0);
  for (Expr count : {queries, keys})
    isOneToken = isOneToken & equal(count, 1);
  // Without a state, one token is too little work to need a form of its own.
  if ((!op.getState() && !op.getFinalState()) || op.getSequences() ||
      op.getResiduals() || op.getCheckpoints())
    isOneToken = isOneToken.like(0);
  ifThen(isOneToken, {}, [&] { emitOneToken(); }, [&] { emitSegments(); });
  op.erase();
}

LogicalResult tileRecurrence(LinearAttentionOp op, const Backend &backend) {
  std::optional<ChunkShape> shape = backend.chooseChunks(op.getKind());
  if (!shape ||
      (shape->slices > 1 && !op.getEpilogue().getOps<NormalizeOp>().empty()))
    return emitError(op.getLoc(), "the state of this recurrence does not fit "
                                  "the chip; fuse the graph for this target");
  RecurrenceTiler(op, *shape, backend.getTasks()).run();
  return success();
}

} // namespace attn
