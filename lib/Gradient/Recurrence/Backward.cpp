#include "lib/Gradient/Recurrence/Backward.h"

#include "dialect/Axes.h"
#include "dialect/CumulativeOps.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "lib/Gradient/Adjoints.h"

using namespace mlir;

namespace attn {
namespace {

using enum Direction;

/// What a transposed state gives for a query, and that state after each block.
struct Reading {
  Field rows;
  Value checkpoints;
};

class BackwardPasses {
public:
  BackwardPasses(const PlainRecurrence &x, Adjoints &adjoints);

  void run();

private:
  Expr widthOf(const View &operand) const {
    return sizeOf(b, operand[kColumns]);
  }
  Expr ageOf(Expr slot) const;
  Field alternate(const Field &field) const;
  Expr readState(Direction direction, Point point) const;
  Value storeState(Direction direction, bool transposed) const;

  LinearAttentionOp runPass(Direction direction, RecurrenceOperands operands);
  LinearAttentionOp runDeltaRule(Direction direction, Value values,
                                 Value state);
  Reading readTransposed(Direction direction, Value queries, Value rows,
                         Value columns, Value state);
  void runForward();
  void runReverse();

  Expr throughStates(const Point &point, double sign) const;
  Value findAnchors() const;
  void addGateGradient();
  void addStateGradient();
  void addGradient(const View &operand, const Span &rows, const Field &gradient,
                   double scale = 1);

  const PlainRecurrence &x;
  Adjoints &adjoints;
  Builder &b;
  Span keyRows, queryRows, positions;
  Slots slots;
  Streams streams;
  Exprs stateBatch;
  Expr keyWidth, valueWidth;

  Field q, k, dO, beta;
  Field r, u, du;
  /// The log gates, and the keys, in each direction.
  Value gates[2], keys[2];
  /// S̃ do and S̃ p; E u, as what was added less what was erased.
  Reading ofOutput, ofErased, added, erased;
  /// The two parts of E before the first token.
  Value firstAdded, firstErased;
  Value updates, initial;
};

} // namespace

static Span findQueryRows(Builder &b, const PlainRecurrence &x) {
  Expr count = sizeOf(b, x.query[kRows]);
  return {x.offset ? max(Expr(b, x.offset), -count) : count.like(0), count};
}

BackwardPasses::BackwardPasses(const PlainRecurrence &x, Adjoints &adjoints)
    : x(x), adjoints(adjoints), b(adjoints.b),
      keyRows{indexConstant(b, 0), sizeOf(b, x.key[kRows])},
      queryRows(x.offset ? findQueryRows(b, x) : keyRows),
      positions{keyRows.offset, x.offset
                                    ? max(max(keyRows.count, 1),
                                          queryRows.offset + queryRows.count)
                                    : keyRows.count},
      slots(b, positions.count, x.sequences),
      streams(x.batch, slots, /*mayLackRows=*/x.offset != nullptr),
      stateBatch(x.batch), keyWidth(widthOf(x.key)),
      valueWidth(widthOf(x.value)) {
  if (x.sequences)
    stateBatch.front() = sizeOf(b, {x.sequences, 0}) - 1;
}

/// The final state is the one after the last key. So the slots past that key
/// have no gate, and their queries take this many steps of its decay instead.
Expr BackwardPasses::ageOf(Expr slot) const {
  return max(slots.tokenAt(slot) - keyRows.count + 1, 0).toF32();
}

/// The state that a direction starts from. Of the heads that share a state,
/// only the first has its cotangent.
Expr BackwardPasses::readState(Direction direction, Point point) const {
  if (direction == Forward)
    return readMatrices(*x.state, stateBatch, point);
  Expr element = readMatrices(*x.ofFinalState, stateBatch, point);
  if (stateBatch.empty())
    return element;
  Expr sharers = countSharers(stateBatch.back(), (*x.ofFinalState)[kHeads]);
  return select(equal(point.batch.back() % max(sharers, 1), 0), element, 0);
}

Value BackwardPasses::storeState(Direction direction, bool transposed) const {
  if (!(direction == Forward ? x.state : x.ofFinalState))
    return {};
  auto element = [&](Point point, Expr) {
    if (x.sequences && direction == Reverse)
      point.batch.front() = stateBatch.front() - 1 - point.batch.front();
    if (transposed)
      std::swap(point.row, point.column);
    return readState(direction, point);
  };
  return sumMatrices(stateBatch, transposed ? valueWidth : keyWidth,
                     transposed ? keyWidth : valueWidth, keyWidth.like(1),
                     element);
}

/// One column, in the forward direction.
static Value sumRows(const Streams &streams, Expr slots, Expr width,
                     const Field &field) {
  return sumMatrices(
      streams.batch, slots, width.like(1), width,
      [&](const Point &point, Expr i) { return field(point.inColumn(i)); });
}

static Field operator*(const Field &left, const Field &right) {
  return [=](const Point &point) {
    Expr first = left(point);
    return first * right(point);
  };
}

/// (−1)^(i − j) is (−1)^i (−1)^j, so Q and K take the sign of the decay.
Field BackwardPasses::alternate(const Field &field) const {
  if (!x.sign)
    return field;
  return field * [this](const Point &point) {
    Expr sign = readMatrices(*x.sign, x.batch, point);
    return select(equal(slots.tokenAt(point.row) % 2, 0), 1, sign);
  };
}

static Field movedBy(const Field &field, int64_t slots) {
  return [=](const Point &point) { return field(point.movedBy(slots)); };
}

static Value createLike(Builder &b, ArrayRef<Expr> batch,
                        ArrayRef<Expr> inner) {
  Exprs sizes(batch);
  sizes.append(inner.begin(), inner.end());
  return createTensor(b, sizes, b.getF32Type());
}

LinearAttentionOp BackwardPasses::runPass(Direction direction,
                                          RecurrenceOperands operands) {
  operands.gate = gates[direction == Reverse];
  operands.sequences =
      direction == Forward ? slots.boundaries : slots.reversedBoundaries;
  auto op = LinearAttentionOp::create(b, operands);
  op.setEvery(kSlotsInBlock);
  return op;
}

/// Gives the residuals, and against time also the last state.
LinearAttentionOp BackwardPasses::runDeltaRule(Direction direction,
                                               Value values, Value state) {
  Value own = keys[direction == Reverse];
  RecurrenceOperands operands = {.query = own,
                                 .key = own,
                                 .value = values,
                                 .state = state,
                                 .residuals = createEmptyLike(b, values)};
  if (x.beta)
    operands.beta = streams.store(direction, keyWidth.like(1), keyRows, beta);
  if (direction == Reverse && firstAdded)
    operands.finalState = createEmptyLike(b, firstAdded);
  LinearAttentionOp op = runPass(direction, operands);
  op.setDelta(true);
  return op;
}

/// `queries` are those of the next slot, so that each meets the state that is
/// left before its own token.
Reading BackwardPasses::readTransposed(Direction direction, Value queries,
                                       Value rows, Value columns, Value state) {
  RecurrenceOperands operands = {.query = queries,
                                 .key = rows,
                                 .value = columns,
                                 .state = state,
                                 .output = createEmptyLike(b, columns)};
  if (x.gate && adjoints.wants(x.gate->tensor))
    operands.checkpoints =
        createLike(b, x.batch, {slots.blocks, valueWidth, keyWidth});
  LinearAttentionOp op = runPass(direction, operands);
  op.setGatesValues(x.gate.has_value());

  Field read = movedBy(streams.load(direction, op.getResult(0)),
                       direction == Forward ? -1 : 1);
  if (x.gate) {
    Field gate = streams.load(direction, gates[direction == Reverse]);
    read = read * [=](const Point &point) { return exp(gate(point)); };
  }
  return {read, operands.checkpoints ? op.getResult(1) : Value()};
}

void BackwardPasses::runForward() {
  r = streams.read(x.value, keyRows);
  if (x.delta) {
    Value values = streams.store(Forward, valueWidth, keyRows, r);
    Value state = storeState(Forward, /*transposed=*/false);
    r = streams.load(Forward,
                     runDeltaRule(Forward, values, state).getResult(0));
  }
  updates = streams.store(Forward, valueWidth, keyRows, x.beta ? beta * r : r);
  u = streams.load(Forward, updates);
  initial = storeState(Forward, /*transposed=*/true);
  ofOutput = readTransposed(
      Forward, streams.store(Forward, valueWidth, queryRows, movedBy(dO, 1)),
      updates, keys[0], initial);
}

void BackwardPasses::runReverse() {
  Value queries = streams.store(Reverse, keyWidth, queryRows, q);
  Value cotangents = streams.store(Reverse, valueWidth, queryRows, dO);
  dO = streams.load(Reverse, cotangents);
  q = streams.load(Reverse, queries);
  RecurrenceOperands operands = {.query = keys[1],
                                 .key = queries,
                                 .value = cotangents,
                                 .state =
                                     storeState(Reverse, /*transposed=*/false),
                                 .output = createEmptyLike(b, cotangents)};
  if (x.state && adjoints.wants(x.state->tensor))
    operands.finalState = createLike(b, stateBatch, {keyWidth, valueWidth});
  LinearAttentionOp sums = runPass(Reverse, operands);
  if (operands.finalState)
    firstAdded = sums.getResult(1);
  du = streams.load(Reverse, sums.getResult(0));

  Value earlier = streams.store(Reverse, valueWidth, positions, movedBy(u, -1));
  added = readTransposed(Reverse, earlier, cotangents, queries,
                         storeState(Reverse, /*transposed=*/true));
  if (!x.delta)
    return;
  LinearAttentionOp rule = runDeltaRule(Reverse, sums.getResult(0), Value());
  if (firstAdded)
    firstErased = rule.getResult(1);
  du = streams.load(Reverse, rule.getResult(0));
  Field p = x.beta ? beta * du : du;
  erased = readTransposed(Reverse, earlier,
                          streams.store(Reverse, valueWidth, keyRows, p),
                          keys[1], Value());
  ofErased = readTransposed(
      Forward, streams.store(Forward, valueWidth, keyRows, movedBy(p, 1)),
      updates, keys[0], initial);
}

/// E u + `sign` · S̃ p
Expr BackwardPasses::throughStates(const Point &point, double sign) const {
  Expr sum = added.rows(point);
  if (!x.delta)
    return sum;
  sum = sum - erased.rows(point);
  return sum + ofErased.rows(point) * sign;
}

/// E ∘ S at the end of each block, summed for each key channel.
Value BackwardPasses::findAnchors() const {
  auto term = [&](const Point &point, Expr column) {
    auto at = [&](Value checkpoints, Expr block) {
      Exprs place = point.batch;
      place.append({block, column, point.column});
      return extract(b, checkpoints, place);
    };
    Expr next = max(slots.blocks - 2 - point.row, 0);
    Expr future = at(added.checkpoints, next);
    if (x.delta)
      future = future - at(erased.checkpoints, next);
    Expr last = point.row * kSlotsInBlock + (kSlotsInBlock - 1);
    future =
        future *
        exp(streams.load(Reverse, gates[1])({point.batch, last, point.column}));

    Expr sequence = slots.sequenceEndingWith(point.row), given = future.like(0);
    if (x.ofFinalState) {
      Exprs batch = point.batch;
      if (x.sequences)
        batch.front() = max(sequence, 0);
      given = readState(Reverse, {batch, point.column, column});
    }
    future = select(sequence < 0, future, given);
    return future * at(ofOutput.checkpoints, point.row);
  };
  return sumMatrices(x.batch, slots.blocks, keyWidth, valueWidth, term);
}

void BackwardPasses::addGateGradient() {
  Field fall = [&](const Point &point) {
    Expr ofQuery = (q * ofOutput.rows)(point), key = k(point);
    Expr ofKey = key * throughStates(point, 1);
    ofQuery = select(streams.holds(queryRows, point.row), ofQuery, 0);
    return ofQuery - select(streams.holds(keyRows, point.row), ofKey, 0);
  };
  Value anchors = findAnchors();
  Expr width = widthOf(*x.gate);
  if (width.asConstant() == 1) {
    fall = streams.load(Forward, sumRows(streams, slots.count, keyWidth, fall));
    Value channels = anchors;
    anchors = sumRows(streams, slots.blocks, keyWidth, [&](const Point &point) {
      return readMatrices(View(channels), x.batch, point);
    });
  }

  Exprs blocks = x.batch;
  blocks.push_back(slots.blocks);
  Value falls = sumMatrices(blocks, width.like(kSlotsInBlock), width,
                            width.like(1), [&](Point point, Expr) {
                              Expr end = point.batch.pop_back_val() + 1;
                              point.row = end * kSlotsInBlock - 1 - point.row;
                              return fall(point);
                            });
  Value sums =
      CumSumOp::create(b, falls.getType(), falls, rankOf(falls) + kRows);

  const View &gate = *x.gate;
  Value gradient = streams.gather(gate, positions, [&](const Point &point) {
    Expr block = point.row / kSlotsInBlock;
    Exprs at = point.batch;
    at.append(
        {block, kSlotsInBlock - 1 - point.row % kSlotsInBlock, point.column});
    Expr sum = extract(b, sums, at);
    sum = sum + readMatrices(View(anchors), x.batch,
                             {point.batch, block, point.column});
    if (!x.offset)
      return sum;
    Expr late = ageOf(point.row);
    late = late * fall(point);
    return select(streams.holds(keyRows, point.row), sum, late);
  });
  adjoints.add(gate.tensor, sumTo(b, gradient, gate.tensor));
}

void BackwardPasses::addStateGradient() {
  auto first = [&](Point point) {
    if (x.sequences)
      point.batch.front() = stateBatch.front() - 1 - point.batch.front();
    Expr sum = readMatrices(View(firstAdded), stateBatch, point);
    return x.delta ? sum - readMatrices(View(firstErased), stateBatch, point)
                   : sum;
  };
  adjoints.add(x.state->tensor,
               sumSharers(*x.state, stateBatch, keyWidth, first));
}

void BackwardPasses::addGradient(const View &operand, const Span &rows,
                                 const Field &gradient, double scale) {
  if (adjoints.wants(operand.tensor))
    adjoints.add(operand.tensor,
                 sumTo(b, streams.gather(operand, rows, gradient, scale),
                       operand.tensor));
}

void BackwardPasses::run() {
  q = alternate(streams.read(x.query, queryRows, x.queryScale));
  k = alternate(streams.read(x.key, keyRows, x.keyScale));
  dO = [&](const Point &) { return f32Constant(b, 0); };
  if (x.ofOutput)
    dO = streams.read(*x.ofOutput, queryRows);
  if (x.beta)
    beta = streams.read(*x.beta, keyRows);
  if (x.gate) {
    Field gate = streams.read(*x.gate, keyRows);
    Expr width = widthOf(*x.gate);
    gates[0] = streams.store(Forward, width, positions, gate);
    gates[1] = streams.store(Reverse, width, positions, movedBy(gate, 1));
  }
  if (x.gate && x.offset)
    dO = dO * [&](const Point &point) {
      Expr age = ageOf(point.row);
      return exp(age * readMatrices(*x.gate, x.batch, point));
    };
  keys[0] = streams.store(Forward, keyWidth, keyRows, k);
  keys[1] = streams.store(Reverse, keyWidth, keyRows, k);
  k = streams.load(Forward, keys[0]);
  runForward();
  runReverse();

  Field own =
      streams.load(Forward, sumRows(streams, slots.count, valueWidth, u * dO));
  addGradient(x.query, queryRows, alternate([&](const Point &point) {
                Expr earlier = ofOutput.rows(point);
                return earlier + (own * k)(point);
              }),
              x.queryScale);
  addGradient(x.key, keyRows, alternate([&](const Point &point) {
                Expr later = throughStates(point, -1);
                return later + (own * q)(point);
              }),
              x.keyScale);
  addGradient(x.value, keyRows, x.beta ? beta * du : du);
  if (x.beta)
    addGradient(*x.beta, keyRows,
                streams.load(Forward, sumRows(streams, slots.count, valueWidth,
                                              r * du)));
  if (x.gate && adjoints.wants(x.gate->tensor))
    addGateGradient();
  if (firstAdded)
    addStateGradient();
}

void runBackwardPasses(const PlainRecurrence &recurrence, Adjoints &adjoints) {
  BackwardPasses(recurrence, adjoints).run();
}

} // namespace attn
