// The `lanes` key loop, for many queries.
//
// Queries lie along the vector lanes, so softmax needs no shuffle, and both
// products multiply a vector of queries by one broadcast element of K or V.
// A *group* is one vector of queries, and a *panel* is as many groups as a
// register tile is wide. The panels of a task take turns at each key tile.

#include "lib/Backend/CPU/Attention/Lookahead.h"
#include "lib/Backend/CPU/Attention/Packing.h"
#include "lib/Backend/CPU/Attention/Shifts.h"
#include "lib/Backend/CPU/Attention/TermTable.h"
#include "lib/Backend/CPU/Attention/Visibility.h"
#include "lib/Backend/CPU/Attention/WeightedValues.h"
#include "lib/Backend/CPU/Tables.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// With fewer slots at once, each maximum would wait for the one before.
constexpr int64_t slotsScaledTogether = 4;
/// AMX adds to the outputs in memory, where rescaling takes a pass of its own.
/// So a row keeps its shift until a score is this much higher.
constexpr double shiftSlack = 5;

/// What the panels of a task share.
struct Workspace {
  explicit Workspace(const Task &task)
      : task(task), wide(Blocking::wide(task)), narrow(Blocking::narrow(task)),
        packed(task, wide, narrow), streams(task), visibility(task),
        rowTerms(TermTable::ofRows(task)), keyTerms(TermTable::ofKeys(task)),
        groups(ceilDiv(task.rows, task.simd.lanes)) {
    int64_t lanes = task.simd.lanes;
    int64_t mostGroups = llvm::divideCeil(task.schedule.getQueryTile(), lanes);
    Type f32 = task.b.getF32Type();
    auto createTile = [&] {
      return Buffer::scratch(task.b, f32,
                             {packed.slots + 1, wide.groups, lanes});
    };
    while (products.size() < task.segments.size())
      products.push_back(createTile());
    scores = products.front();
    terms = task.hasScore && task.op.getReduction() ? createTile() : scores;
    if (task.kernel.usesParts())
      split.emplace(task, packed, wide.groups);
    level = Buffer::scratch(task.b, f32, {mostGroups, lanes});
    total = Buffer::scratch(task.b, f32, {mostGroups, lanes});
  }

  RowState loadState(Expr firstGroup, int64_t count) const {
    RowState state;
    for (int64_t i = 0; i < count; ++i) {
      state.level.push_back(level.load({firstGroup + i, 0}, task.simd.lanes));
      state.total.push_back(total.load({firstGroup + i, 0}, task.simd.lanes));
    }
    return state;
  }

  void storeState(const RowState &state, Expr firstGroup) const {
    for (size_t i = 0; i < state.total.size(); ++i) {
      level.store(state.level[i], {firstGroup + i, 0});
      total.store(state.total[i], {firstGroup + i, 0});
    }
  }

  const Task &task;
  Blocking wide, narrow;
  PackedOperands packed;
  std::optional<SplitOperands> split;
  KeyStreams streams;
  Visibility visibility;
  TermTable rowTerms, keyTerms;
  /// The groups that this task has.
  Expr groups;
  /// [slot][group of the panel][lane]; then the weights, by words of slots.
  Buffer scores;
  /// Likewise the products of each segment, the first of which become
  /// `scores`, and the terms of a reduction.
  SmallVector<Buffer> products;
  Buffer terms;
  /// [group][lane]
  Buffer level, total;
};

/// One panel against one key tile.
class Panel : public ScoreTile {
public:
  Panel(const Workspace &space, Blocking blocking, Expr firstGroup,
        const Step &step)
      : space(space), task(space.task), packed(space.packed), b(task.b),
        lanes(task.simd.lanes), blocking(blocking), firstGroup(firstGroup),
        keys(step.keys),
        range(space.visibility.rangeOf(keys, firstGroup, blocking.groups)),
        seesKeys(range.begin < range.end),
        lookahead(task, space.streams, step, firstGroup * lanes,
                  blocking.groups * lanes) {
    int64_t perStep =
        task.kernel.usesTiles() ? blocking.rows : task.kernel.stepElements();
    range.begin = range.begin / perStep * perStep;
  }

  Expr seesAnyKey() const { return seesKeys; }

  /// scores = Q Kᵀ
  void multiplyKeys(const KeyWords &words) {
    resetTop();
    scoreBits = bitcast(floatVector(b, lanes, 0), b.getI32Type());
    Expr blocks = ceilDiv(range.end - range.begin, blocking.rows);
    Lookahead::Pace pace = lookahead.paceScores(blocks);
    forLoop(b, 0, blocks, 1, {top, scoreBits}, [&](Expr block) {
      lookahead.prefetchRows(block, blocks);
      pace.prefetch(block, 1);
      if (task.kernel.usesTiles())
        return storeProducts(words, range.begin + block * blocking.rows);
      // The last block overlaps the one before, and so stays within the keys.
      Expr slot = min(range.begin + block * blocking.rows,
                      max(range.end - blocking.rows, 0));
      for (size_t segment = 0; segment < task.segments.size(); ++segment)
        task.kernel.multiply(keyProduct(segment, words, slot))
            .forEach([&](int64_t i, int64_t group, Expr sum) {
              Expr product = sum * packed.remainingScale;
              if (segment > 0)
                return space.products[segment].store(product,
                                                     {slot + i, group, 0});
              putScore(product, slot + i, group);
              scoreBits = scoreBits | bitcast(sum, b.getI32Type());
            });
    });
    if (space.split)
      for (auto [segment, products] :
           llvm::zip_equal(task.segments, space.products))
        space.split->completeScores(words, segment, products, range.begin,
                                    roundUp(range.end, slotsScaledTogether),
                                    firstGroup, blocking.groups);
    if (task.kernel.usesTiles())
      scaleProducts();
  }

  void applyScore() {
    if (!task.hasScore)
      return;
    SmallVector<Exprs> rows = findCoordinates();
    rewriteScores([&](Expr first, Expr slot, int64_t group) {
      Exprs products = {first};
      for (const Buffer &other : llvm::drop_begin(space.products))
        products.push_back(other.load({slot, group, 0}, lanes));
      RowLanesReader reader = readerAt(slot);
      Score score =
          inlineScore(task.op, products, rows[group], reader.key, reader,
                      recall(task.op.getScore(), slot, group));
      if (score.term)
        space.terms.store(*score.term, {slot, group, 0});
      return score.value;
    });
  }

  /// Turns the scores into weights. Returns the factors for earlier outputs.
  Rows normalize(Expr hasModerateValues) {
    RowState state = space.loadState(firstGroup, blocking.groups);
    if (task.op.getReduction())
      reduceTerms(state.total);
    Rows rescale(blocking.groups, floatVector(b, lanes, 1));
    auto shifted = [&] {
      applyMask();
      llvm::copy(task.normalizer->step(*this, state), rescale.begin());
    };
    if (task.hasWholeShifts)
      ifThen(
          hasModerateValues & needsNoShift(state, scoreBits), {state, rescale},
          [&] { setUnshiftedSums(state, weighUnshifted(state.total)); },
          shifted);
    else
      shifted();
    space.storeState(state, firstGroup);
    return rescale;
  }

  Rows maxOfRows(const Rows &floor) override {
    Rows result;
    for (auto [before, now] : llvm::zip_equal(floor, top))
      result.push_back(
          task.kernel.usesTiles() && task.usesPairs
              ? select(now > before + shiftSlack, now, before)
              : higher(before, task.hasWholeShifts ? shiftAbove(now) : now));
    return result;
  }

  Rows weighAndSum(const Rows &sums,
                   function_ref<Expr(Expr, size_t)> weigh) override {
    if (task.hasWeight)
      return weighThroughRegion(sums, weigh);
    return weighScores(
        sums, task.normalizer->hiddenScore,
        [&](Expr score, Expr, int64_t group) { return weigh(score, group); });
  }

  /// outputs = outputs · rescale + weights V
  void multiplyValues(const Rows &rescale, const ValueWords &values) const {
    Expr hidesKeys = task.hasScore ? values.isFinite.like(1) : range.hidesKeys;
    addWeightedValues({task, packed, space.split, lookahead, blocking,
                       firstGroup, space.scores, scorePitch(), range.begin,
                       range.end, hidesKeys, values.words},
                      rescale, values.isFinite);
  }

private:
  using Rewrite = function_ref<Expr(Expr score, Expr slot, int64_t group)>;

  int64_t scorePitch() const { return space.wide.groups * lanes; }

  /// The block of keys that starts at `slot`.
  BlockProduct keyProduct(size_t segment, const KeyWords &words,
                          Expr slot) const {
    int64_t perWord = packed.format.elements();
    Expr first = words.first + slot * packed.depth;
    auto key = [=, this](int64_t i, Expr word) {
      if (space.split)
        return space.split->keyAt(slot + i, word);
      return Place{
          words.memory, {first + word + i * packed.depth}, packed.depth};
    };
    auto queries = [this](int64_t group, Expr word) {
      if (space.split)
        return space.split->queriesAt(firstGroup + group, word);
      return Place{packed.queries, {firstGroup + group, word, 0}, lanes};
    };
    auto [begin, end] = task.segments[segment];
    return {
        blocking.rows, blocking.groups, begin / perWord, ceilDiv(end, perWord),
        key,           queries};
  }

  void storeProducts(const KeyWords &words, Expr slot) const {
    for (size_t segment = 0; segment < task.segments.size(); ++segment)
      task.kernel.multiplyInto(
          keyProduct(segment, words, slot),
          [&](int64_t i, int64_t group) {
            return Place{
                space.products[segment], {slot + i, group, 0}, scorePitch()};
          },
          /*adds=*/constant(b, b.getI1Type(), 0));
  }

  /// A pass of its own, since a load waits long for a tile's store.
  void scaleProducts() {
    auto scale = [&](const Buffer &products, Expr slot, int64_t group) {
      Expr scaled =
          products.load({slot, group, 0}, lanes) * packed.remainingScale;
      products.store(scaled, {slot, group, 0});
      return scaled;
    };
    forLoop(
        b, range.begin, range.end, slotsScaledTogether, {top}, [&](Expr first) {
          for (int64_t group = 0; group < blocking.groups; ++group) {
            Expr highest = floatVector(b, lanes, hiddenScore);
            for (int64_t i = 0; i < slotsScaledTogether; ++i) {
              highest = higher(highest, scale(space.scores, first + i, group));
              for (const Buffer &other : llvm::drop_begin(space.products))
                scale(other, first + i, group);
            }
            top[group] = higher(top[group], highest);
          }
        });
  }

  /// For each group.
  SmallVector<Exprs> findCoordinates() const {
    SmallVector<Exprs> rows;
    for (int64_t group = 0; group < blocking.groups; ++group)
      rows.push_back(task.coordinatesOf(((firstGroup + group) * lanes).toI32() +
                                        laneNumbers(b, lanes)));
    return rows;
  }

  RowLanesReader readerAt(Expr slot) const {
    return {keys.begin + slot.toI32(), slot - range.begin, lanes};
  }

  IRMapping recall(Region &region, Expr slot, int64_t group) const {
    IRMapping known;
    space.rowTerms.recall(known, region, (firstGroup + group) * lanes,
                          /*wholeGroup=*/true);
    space.keyTerms.recall(known, region, slot);
    return known;
  }

  void forEachScore(const Carried &carried,
                    function_ref<void(Expr slot, int64_t group)> body) const {
    forLoop(b, range.begin, range.end, 1, carried, [&](Expr slot) {
      for (int64_t group = 0; group < blocking.groups; ++group)
        body(slot, group);
    });
  }

  Expr loadScore(Expr slot, int64_t group) const {
    return space.scores.load({slot, group, 0}, lanes);
  }

  void resetTop() {
    top.assign(blocking.groups, floatVector(b, lanes, hiddenScore));
  }

  void putScore(Expr score, Expr slot, int64_t group) {
    space.scores.store(score, {slot, group, 0});
    top[group] = higher(top[group], score);
  }

  void rewriteScores(Rewrite rewrite) {
    resetTop();
    forEachScore({top}, [&](Expr slot, int64_t group) {
      putScore(rewrite(loadScore(slot, group), slot, group), slot, group);
    });
  }

  Expr isVisible(Expr slot, int64_t group) const {
    return space.visibility.isVisible(firstGroup + group, slot);
  }

  void applyMask() {
    ifThen(
        range.hidesKeys, {top},
        [&] {
          rewriteScores([&](Expr score, Expr slot, int64_t group) {
            return select(isVisible(slot, group), score,
                          task.normalizer->hiddenScore);
          });
        },
        [&] {
          // Most such tiles need no maximum, so the products do not take it.
          if (task.hasWholeShifts)
            rewriteScores([](Expr score, Expr, int64_t) { return score; });
        });
  }

  void reduceTerms(Rows &totals) const {
    Reducer reducer = task.normalizer->reducer;
    Rows parts(totals.size(), floatVector(b, lanes, reducer.identity()));
    auto reduceTile = [&](bool isMasked) {
      forEachScore({parts}, [&](Expr slot, int64_t group) {
        Expr term = space.terms.load({slot, group, 0}, lanes);
        if (isMasked)
          term = select(isVisible(slot, group), term, reducer.identity());
        parts[group] = reducer(parts[group], term);
      });
    };
    ifThen(
        range.hidesKeys, {parts}, [&] { reduceTile(true); },
        [&] { reduceTile(false); });
    for (auto [total, part] : llvm::zip_equal(totals, parts))
      total = reducer(total, part);
  }

  /// The sums are of the weights before the region.
  Rows weighThroughRegion(const Rows &sums,
                          function_ref<Expr(Expr, size_t)> weigh) {
    SmallVector<Exprs> rows = findCoordinates();
    Rows added(sums.size(), floatVector(b, lanes, 0));
    forEachScore({added}, [&](Expr slot, int64_t group) {
      Expr weight = weigh(loadScore(slot, group), group);
      added[group] = added[group] + weight;
      RowLanesReader reader = readerAt(slot);
      space.scores.store(inlineWeight(task.op, weight, rows[group], reader.key,
                                      reader,
                                      recall(task.op.getWeight(), slot, group)),
                         {slot, group, 0});
    });
    if (task.usesPairs)
      weighScores(sums, 0, [](Expr weight, Expr, int64_t) { return weight; });
    for (auto [total, before] : llvm::zip_equal(added, sums))
      total = total + before;
    return added;
  }

  Rows weighUnshifted(Rows sums) {
    auto add = [&](Rewrite weigh) {
      llvm::copy(weighScores(sums, hiddenScore, weigh), sums.begin());
    };
    ifThen(
        range.hidesKeys, {sums},
        [&] {
          add([&](Expr score, Expr slot, int64_t group) {
            return select(isVisible(slot, group), unshiftedWeight(score), 0);
          });
        },
        [&] {
          add([](Expr score, Expr, int64_t) { return unshiftedWeight(score); });
        });
    return sums;
  }

  /// Packs the weights into words. `hidden` is a score that has no weight.
  Rows weighScores(const Rows &sums, double hidden, Rewrite weigh) {
    int64_t perWord = packed.format.elements();
    if (perWord > 1) // The last word may be half empty.
      for (int64_t group = 0; group < blocking.groups; ++group)
        space.scores.store(floatVector(b, lanes, hidden),
                           {range.end, group, 0});
    // Summing each tile from zero keeps the error of long rows small.
    Rows added(sums.size(), floatVector(b, lanes, 0));
    forLoop(b, range.begin, range.end, perWord, {added}, [&](Expr slot) {
      for (int64_t group = 0; group < blocking.groups; ++group) {
        Exprs weights;
        for (int64_t i = 0; i < perWord; ++i) {
          weights.push_back(weigh(loadScore(slot + i, group), slot + i, group));
          added[group] = added[group] + weights.back();
        }
        space.scores.store(packed.format.pack(weights),
                           {slot / perWord, group, 0});
      }
    });
    for (auto [total, before] : llvm::zip_equal(added, sums))
      total = total + before;
    return added;
  }

  const Workspace &space;
  const Task &task;
  const PackedOperands &packed;
  Builder &b;
  int64_t lanes;
  Blocking blocking;
  Expr firstGroup;
  const Keys &keys;
  SlotRange range;
  Expr seesKeys;
  Lookahead lookahead;
  /// Each row's highest score, kept up while scores are in registers.
  Rows top;
  /// The OR of all products' bits.
  Expr scoreBits;
};

/// Covers the groups with wide panels, and those left over with narrow ones.
/// `prepare` gets each group just before its panel runs.
void forEachPanel(const Workspace &space,
                  function_ref<void(Expr group)> prepare,
                  function_ref<void(Blocking, Expr firstGroup)> body) {
  Builder &b = space.task.b;
  int64_t width = space.wide.groups;
  Expr whole = space.groups / width * width;
  forLoop(b, 0, space.groups, 1, {}, [&](Expr group) {
    prepare(group);
    if (width == 1)
      return body(space.wide, group);
    ifThen(equal(group % width, width - 1), {},
           [&] { body(space.wide, group - (width - 1)); });
    ifThen(group >= whole, {}, [&] { body(space.narrow, group); });
  });
}

void finishGroup(const Workspace &space, Expr group) {
  const Task &task = space.task;
  Rows factors = task.normalizer->finish(space.loadState(group, 1));
  space.packed.unpackOutputs(group, factors.front());
  if (task.op.getStatistics().empty())
    return;
  Expr first = group * task.simd.lanes;
  Expr count = min(task.rows - first, task.simd.lanes);
  forLoop(task.b, 0, count, 1, {}, [&](Expr lane) {
    task.storeStatistics(first + lane, space.level.load({group, lane}),
                         space.total.load({group, lane}));
  });
}

} // namespace

void emitLanesLoop(const Task &task) {
  Builder &b = task.b;
  Workspace space(task);

  forLoop(b, 0, space.groups, 1, {}, [&](Expr group) {
    space.packed.clearOutputs(group);
    Type lanes = VectorType::get(task.simd.lanes, b.getF32Type());
    space.storeState(task.normalizer->init(b, lanes, 1), group);
  });

  task.forEachStep([&](const Step &step) {
    KeyWords keys = space.packed.packKeys(step.keys);
    ValueWords values = task.readsValues
                            ? space.packed.packValues(step.keys, keys)
                            : ValueWords();
    if (space.split) {
      space.split->splitKeys(keys, step.keys);
      values.isFinite = values.isFinite & space.split->splitValues(step.keys);
    }
    ifThen(!step.isLast, {}, [&] { space.streams.aimAt(step.next); });
    space.visibility.evaluate(step.keys);
    space.rowTerms.fillRows(step);
    space.keyTerms.fillKeys(step.keys);

    // Q is packed late, so that fetching it overlaps the earlier panels.
    auto packQueries = [&](Expr group) {
      ifThen(step.isFirst, {}, [&] {
        space.packed.packQueries(group);
        if (space.split)
          space.split->splitQueries(group);
      });
    };
    forEachPanel(space, packQueries, [&](Blocking blocking, Expr firstGroup) {
      Panel panel(space, blocking, firstGroup, step);
      ifThen(panel.seesAnyKey(), {}, [&] {
        panel.multiplyKeys(keys);
        panel.applyScore();
        Rows rescale = panel.normalize(values.isModerate);
        if (task.readsValues)
          panel.multiplyValues(rescale, values);
      });
    });
  });

  forLoop(b, 0, space.groups, 1, {},
          [&](Expr group) { finishGroup(space, group); });
}

} // namespace attn::cpu
