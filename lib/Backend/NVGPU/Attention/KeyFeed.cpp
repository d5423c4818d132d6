// Rows past a tile's end repeat its last one. Nothing out of bounds or past a
// sequence's length is read, and the mask gives the repeats no weight.

#include "lib/Backend/NVGPU/Attention/KeyFeed.h"

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

/// Moves `end` past the staging area, which takes what the chip has left.
static std::optional<LoadPlan>
planLoad(const TileShape &shape, unsigned operand, const Chip &chip, int &end) {
  if (!shape.computes(operand))
    return shape.planLoad(operand);
  std::optional<LoadPlan> plan =
      shape.planLoad(operand, static_cast<int>(chip.sharedBytes) - end);
  end += plan ? plan->stagingBytes : 0;
  return plan;
}

KeyFeed::KeyFeed(PartialOp op, const Chip &chip, const Operands &operands,
                 int staging, bool stagesRows)
    : b(operands.rows.builder()), op(op), shape(op), operands(operands),
      type(operands.query.elementType), steps(Expr(b, op.getSteps()).toI32()),
      keys{operands.key, &Operands::keyOffset, shape.keys(), shape.keysOffset(),
           shape.keys().size()},
      values{operands.value, &Operands::valueOffset, shape.values(),
             shape.valuesOffset(), shape.valueStageBytes()},
      stagesRows(stagesRows), sharedBytes(staging) {
  for (auto [operand, source] : {std::pair(kKey, &keys), {kValue, &values}}) {
    source->staging = sharedBytes;
    std::optional<LoadPlan> plan = planLoad(shape, operand, chip, sharedBytes);
    if (plan && plan->isCopy)
      source->gathered.emplace(*plan, shape.threads());
    else if (plan)
      source->held =
          source->computed.emplace(*plan, shape.threads()).holdNothing(b);
  }
}

int KeyFeed::measure(PartialOp op, const Chip &chip, int staging) {
  TileShape shape(op);
  for (unsigned operand : {kKey, kValue})
    planLoad(shape, operand, chip, staging);
  return staging;
}

void KeyFeed::requestQueries() {
  auto rowAt = [&](Expr row) {
    return operands.coordinatesOf(min(row, operands.rows - 1));
  };
  auto copy = [&] {
    queries().copyAsync(shape.threads(), [&](Expr row) {
      return globalPointer(operands.query, operands.queryOffset(rowAt(row)));
    });
  };
  auto locateQuery = [&](Expr row) {
    Exprs at = rowAt(row), point = operands.batchIn(operands.query, at);
    point.append({at.back(), row.like(0)});
    return point;
  };
  // The rest of shared memory is still free for Q's stored bytes.
  auto compute = [&] {
    unsigned columns = operands.query.sizes.size() - 1;
    unsigned varying = std::min(op.getHeads() ? 2U : 1U, columns);
    ComputedTile tile(
        LoadPlan(op, kQuery,
                 {shape.queryTile, shape.keyWidth, columns, columns - varying},
                 sharedBytes - shape.keysOffset()),
        shape.threads());
    ComputedTile::Held held = tile.holdNothing(b);
    Expr staging = steps.like(shape.keysOffset());
    tile.request(staging, locateQuery, held);
    commitCopies(b);
    waitAndMeet(0);
    tile.convert(staging, locateQuery, held, queries());
    syncBlock(b);
  };
  ifThen(steps > 0, {},
         [&] { shape.problem.isComputed[kQuery] ? compute() : copy(); });
}

Exprs KeyFeed::locate(const Source &source, const KeyTile &range,
                      Expr row) const {
  Exprs point = operands.batchIn(source.memory, operands.origin);
  point.append({min(range.begin + row, range.end - 1), row.like(0)});
  return point;
}

void KeyFeed::request(Source &source, Expr step) {
  ifThen(step < steps, source.held, [&] {
    KeyTile range = inlineKeys(op, step);
    auto locateKey = [&](Expr row) { return locate(source, range, row); };
    if (source.computed)
      return source.computed->request(step.like(source.staging), locateKey,
                                      source.held);
    if (source.gathered)
      return source.gathered->copyAsync(locateKey, tileOf(source, step));
    tileOf(source, step).copyAsync(shape.threads(), [&](Expr row) {
      Expr key = min(range.begin + row, range.end - 1);
      return globalPointer(source.memory, (operands.*source.rowOffset)(key));
    });
  });
  commitCopies(b);
}

void KeyFeed::convert(const Source &source, Expr step) {
  if (!source.computed)
    return;
  KeyTile range = inlineKeys(op, step);
  source.computed->convert(
      step.like(source.staging),
      [&](Expr row) { return locate(source, range, row); }, source.held,
      tileOf(source, step));
  syncBlock(b);
}

void KeyFeed::waitAndMeet(int pending) {
  waitForCopies(b, pending);
  syncBlock(b);
}

SharedTile KeyFeed::tileOf(const Source &source, Expr step) const {
  Expr stage = step % shape.tileStages() * source.stageBytes;
  return {source.layout, stage + source.offset, type};
}

namespace {

/// Tiles are copied in the order K₀ V₀ K₁ V₁ …, one group each. As soon as the
/// block is done with a tile, the copy that reuses its memory starts.
class AlternatingFeed final : public KeyFeed {
public:
  explicit AlternatingFeed(auto &&...arguments) : KeyFeed(arguments...) {}

  void start() override {
    for (int step = 0; step < shape.stages; ++step) {
      request(keys, steps.like(step));
      if (step + 1 < shape.stages)
        request(values, steps.like(step));
    }
  }
  void waitForOldestTile() override { waitAndMeet(2 * shape.stages - 2); }

  SharedTile awaitKeys(Expr step) override {
    waitForOldestTile();
    request(values, step + (shape.stages - 1));
    return tileOf(keys, step);
  }
  void afterScores(Expr step) override {
    if (stagesRows)
      return waitAndMeet(std::min(shape.stages - 1, 1));
    waitForOldestTile();
    request(keys, step + shape.stages);
  }
  void afterTerms(Expr step) override {
    if (stagesRows)
      request(keys, step + shape.stages);
  }
  SharedTile awaitValues(Expr step) override { return tileOf(values, step); }
};

/// K's tile serves as V. The groups that V would have hold the staged rows.
class LatentFeed final : public KeyFeed {
public:
  explicit LatentFeed(auto &&...arguments) : KeyFeed(arguments...) {}

  void start() override {
    for (int step = 0; step + 1 < shape.stages; ++step) {
      request(keys, steps.like(step));
      commitCopies(b);
    }
  }
  void waitForOldestTile() override { waitAndMeet(2 * shape.stages - 3); }

  SharedTile awaitKeys(Expr step) override {
    waitForOldestTile();
    request(keys, step + (shape.stages - 1));
    return tileOf(keys, step);
  }
  void afterScores(Expr) override {
    if (stagesRows)
      waitAndMeet(1);
  }
  SharedTile awaitValues(Expr step) override {
    commitCopies(b);
    return tileOf(values, step);
  }
};

/// A computed operand's staging area is free as soon as its tile is made, so
/// its next bytes have a whole step to arrive. A stored one has half a step.
class ComputingFeed final : public KeyFeed {
public:
  explicit ComputingFeed(auto &&...arguments) : KeyFeed(arguments...) {}

  void start() override {
    request(keys, steps.like(0));
    requestValuesAhead(steps.like(0));
  }
  void waitForOldestTile() override { waitAndMeet(copiesValues() ? 0 : 1); }

  SharedTile awaitKeys(Expr step) override {
    waitForOldestTile();
    if (copiesValues())
      request(values, step);
    convert(keys, step);
    if (keys.computed)
      request(keys, step + 1);
    return tileOf(keys, step);
  }
  void afterScores(Expr step) override {
    if (stagesRows || !shape.problem.valueInKey)
      waitAndMeet(keys.computed ? 1 : 0);
    if (!keys.computed)
      request(keys, step + 1);
  }
  SharedTile awaitValues(Expr step) override {
    convert(values, step);
    requestValuesAhead(step + 1);
    return tileOf(values, step);
  }

private:
  bool copiesValues() const {
    return !values.computed && !shape.problem.valueInKey;
  }
  void requestValuesAhead(Expr step) {
    if (values.computed)
      request(values, step);
    else if (shape.problem.valueInKey)
      commitCopies(b);
  }
};

/// There is room for one tile, so nothing is on its way during a product.
class SerialFeed final : public KeyFeed {
public:
  explicit SerialFeed(auto &&...arguments) : KeyFeed(arguments...) {}

  void start() override { commitCopies(b); }
  void waitForOldestTile() override { waitAndMeet(0); }

  SharedTile awaitKeys(Expr step) override { return fetch(keys, step); }
  void afterScores(Expr) override {}
  SharedTile awaitValues(Expr step) override {
    return shape.problem.valueInKey ? tileOf(values, step)
                                    : fetch(values, step);
  }

private:
  SharedTile fetch(Source &source, Expr step) {
    syncBlock(b);
    request(source, step);
    waitForOldestTile();
    convert(source, step);
    return tileOf(source, step);
  }
};

} // namespace

std::unique_ptr<KeyFeed> KeyFeed::create(PartialOp op, const Chip &chip,
                                         const Operands &operands, int staging,
                                         bool stagesRows) {
  TileShape shape(op);
  auto make = [&]<typename Feed>() -> std::unique_ptr<KeyFeed> {
    return std::make_unique<Feed>(op, chip, operands, staging, stagesRows);
  };
  if (shape.takesTurns())
    return make.operator()<SerialFeed>();
  if (shape.computes(kKey) || shape.computes(kValue))
    return make.operator()<ComputingFeed>();
  if (shape.problem.valueInKey)
    return make.operator()<LatentFeed>();
  return make.operator()<AlternatingFeed>();
}

} // namespace attn::nvgpu
