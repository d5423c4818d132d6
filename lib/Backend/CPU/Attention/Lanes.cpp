// The `lanes` key loop, for many queries.
//
// Queries lie along the vector lanes, so softmax needs no shuffle, and both
// products multiply a vector of queries by one broadcast element of K or V.
// A *group* is one vector of queries, and a *panel* is as many groups as a
// register tile is wide. The panels of a task take turns at each key tile.

#include "lib/Backend/CPU/Attention/Lookahead.h"
#include "lib/Backend/CPU/Attention/Packing.h"
#include "lib/Backend/CPU/Attention/Shifts.h"
#include "lib/Backend/CPU/Attention/Visibility.h"
#include "lib/Backend/CPU/Tables.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// What the panels of a task share.
struct Workspace {
  explicit Workspace(const Task &task)
      : task(task), wide(Blocking::wide(task)), narrow(Blocking::narrow(task)),
        packed(task, wide, narrow), visibility(task),
        groups(ceilDiv(task.rows, task.simd.lanes)) {
    int64_t lanes = task.simd.lanes;
    int64_t mostGroups = llvm::divideCeil(task.schedule.getQueryTile(), lanes);
    int64_t slots = std::max<int64_t>(task.schedule.getKeyTile(), narrow.rows);
    Type f32 = task.b.getF32Type();
    scores = Buffer::scratch(task.b, f32, {slots + 1, wide.groups, lanes});
    highest = Buffer::scratch(task.b, f32, {mostGroups, lanes});
    sum = Buffer::scratch(task.b, f32, {mostGroups, lanes});
  }

  SoftmaxState loadState(Expr firstGroup, int64_t count) const {
    SoftmaxState state;
    for (int64_t i = 0; i < count; ++i) {
      state.highest.push_back(
          highest.load({firstGroup + i, 0}, task.simd.lanes));
      state.sum.push_back(sum.load({firstGroup + i, 0}, task.simd.lanes));
    }
    return state;
  }

  void storeState(const SoftmaxState &state, Expr firstGroup) const {
    for (size_t i = 0; i < state.sum.size(); ++i) {
      highest.store(state.highest[i], {firstGroup + i, 0});
      sum.store(state.sum[i], {firstGroup + i, 0});
    }
  }

  const Task &task;
  Blocking wide, narrow;
  PackedOperands packed;
  Visibility visibility;
  /// The groups that this task has.
  Expr groups;
  /// [slot][group of the panel][lane]; then the weights, by words of slots.
  Buffer scores;
  /// [group][lane]
  Buffer highest, sum;
};

/// One panel against one key tile.
class Panel : public ScoreTile {
public:
  Panel(const Workspace &space, Blocking blocking, Expr firstGroup,
        const Step &step)
      : space(space), task(space.task), packed(space.packed), b(task.b),
        lanes(task.simd.lanes), blocking(blocking), firstGroup(firstGroup),
        step(step), keys(step.keys),
        range(space.visibility.rangeOf(keys, firstGroup, blocking.groups)),
        seesKeys(range.begin < range.end) {
    int64_t perWord = packed.format.elements();
    range.begin = range.begin / perWord * perWord;
  }

  Expr seesAnyKey() const { return seesKeys; }

  /// scores = Q Kᵀ
  void multiplyKeys(const KeyWords &words) {
    resetTop();
    scoreBits = bitcast(floatVector(b, lanes, 0), b.getI32Type());
    Expr blocks = ceilDiv(range.end - range.begin, blocking.rows);
    Lookahead lookahead(task, step, firstGroup * lanes, blocking.groups * lanes,
                        blocks);
    forLoop(b, 0, blocks, 1, {top, scoreBits}, [&](Expr block) {
      lookahead.prefetch(block);
      // The last block overlaps the one before, and so stays within the keys.
      Expr slot = min(range.begin + block * blocking.rows,
                      max(range.end - blocking.rows, 0));
      Expr first = words.first + slot * packed.depth;
      RegisterTile tile(b, blocking.rows, blocking.groups, lanes);
      tile.accumulate(
          0, packed.depth, 1,
          [&](int64_t i, Expr word) {
            return words.memory.load({first + word + i * packed.depth});
          },
          [&](int64_t group, Expr word) {
            return packed.queries.load({firstGroup + group, word, 0}, lanes);
          },
          [&](Expr key, Expr query, Expr sum) {
            return packed.format.multiplyAdd(key, query, sum);
          });
      tile.forEach([&](int64_t i, int64_t group, Expr sum) {
        putScore(sum * packed.remainingScale, slot + i, group);
        scoreBits = scoreBits | bitcast(sum, b.getI32Type());
      });
    });
  }

  void applyScore() {
    if (!task.hasScore)
      return;
    SmallVector<Exprs> rows;
    for (int64_t group = 0; group < blocking.groups; ++group)
      rows.push_back(task.coordinatesOf(((firstGroup + group) * lanes).toI32() +
                                        laneNumbers(b, lanes)));
    rewriteScores([&](Expr score, Expr slot, int64_t group) {
      Expr key = keys.begin + slot.toI32();
      RowLanesReader reader{key, slot - range.begin, lanes};
      return broadcast(inlineScore(task.op, score, rows[group], key, reader),
                       lanes);
    });
  }

  /// Turns the scores into weights. Returns the factors for earlier outputs.
  Rows normalize(Expr hasModerateValues) {
    SoftmaxState state = space.loadState(firstGroup, blocking.groups);
    Rows rescale(blocking.groups, floatVector(b, lanes, 1));
    auto shifted = [&] {
      applyMask();
      Normalizer normalizer = task.normalizer(packed.format.elementType(b));
      llvm::copy(normalizer.step(*this, state), rescale.begin());
    };
    if (task.hasWholeShifts)
      ifThen(
          hasModerateValues & needsNoShift(state, scoreBits), {state, rescale},
          [&] { setUnshiftedSums(state, weighUnshifted(state.sum)); }, shifted);
    else
      shifted();
    space.storeState(state, firstGroup);
    return rescale;
  }

  Rows maxOfRows(const Rows &floor) override {
    Rows result;
    for (auto [before, now] : llvm::zip_equal(floor, top))
      result.push_back(
          higher(before, task.hasWholeShifts ? shiftAbove(now) : now));
    return result;
  }

  Rows weighAndSum(const Rows &sums,
                   function_ref<Expr(Expr, size_t)> weigh) override {
    return weighScores(sums, [&](Expr score, Expr, int64_t group) {
      return weigh(score, group);
    });
  }

  /// outputs = outputs · rescale + weights V. Unless `finite`, V may hold a NaN
  /// or an infinity, which must not reach the rows that cannot see it.
  void multiplyValues(const Rows &rescale, Expr finite) const {
    const WordFormat &format = packed.format;
    Expr width = task.value.width;
    Expr careful = !finite & (task.hasScore ? finite.like(1) : range.hidesKeys);
    ifThen(
        careful, {},
        [&] {
          addValues({width.like(0), width, 1}, rescale,
                    [&](Expr value, Expr weight, Expr sum) {
                      return format.multiplyAdd(
                          format.dropUnweighted(value, weight), weight, sum);
                    });
        },
        [&] {
          for (const ColumnRun &run : blocking.cover(width))
            addValues(run, rescale, [&](Expr value, Expr weight, Expr sum) {
              return format.multiplyAdd(value, weight, sum);
            });
        });
  }

private:
  using Rewrite = function_ref<Expr(Expr score, Expr slot, int64_t group)>;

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
    forLoop(b, range.begin, range.end, 1, {top}, [&](Expr slot) {
      for (int64_t group = 0; group < blocking.groups; ++group)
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
            return select(isVisible(slot, group), score, task.hidden);
          });
        },
        [&] {
          // Most such tiles need no maximum, so the products do not take it.
          if (task.hasWholeShifts)
            rewriteScores([](Expr score, Expr, int64_t) { return score; });
        });
  }

  Rows weighUnshifted(Rows sums) {
    auto add = [&](Rewrite weigh) {
      llvm::copy(weighScores(sums, weigh), sums.begin());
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

  Rows weighScores(const Rows &sums, Rewrite weigh) {
    int64_t perWord = packed.format.elements();
    if (perWord > 1) // The last word may be half empty.
      for (int64_t group = 0; group < blocking.groups; ++group)
        space.scores.store(floatVector(b, lanes, task.hidden),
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

  void addValues(const ColumnRun &run, const Rows &rescale,
                 RegisterTile::MultiplyAdd multiplyAdd) const {
    int64_t perWord = packed.format.elements();
    Expr begin = range.begin / perWord, end = ceilDiv(range.end, perWord);
    forLoop(b, run.begin, run.end, run.columns, {}, [&](Expr column) {
      RegisterTile tile(b, run.columns, blocking.groups, lanes);
      tile.accumulate(
          begin, end, 1,
          [&](int64_t i, Expr word) {
            return packed.values.load({word, column + i});
          },
          [&](int64_t group, Expr word) { return loadScore(word, group); },
          multiplyAdd);
      tile.forEach([&](int64_t i, int64_t group, Expr sum) {
        SmallVector<Term> at = {firstGroup + group, column + i, 0};
        packed.outputs.store(
            fma(packed.outputs.load(at, lanes), rescale[group], sum), at);
      });
    });
  }

  const Workspace &space;
  const Task &task;
  const PackedOperands &packed;
  Builder &b;
  int64_t lanes;
  Blocking blocking;
  Expr firstGroup;
  const Step &step;
  const Keys &keys;
  SlotRange range;
  Expr seesKeys;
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
  Rows factors =
      task.normalizer(task.b.getF32Type()).finish(space.loadState(group, 1));
  space.packed.unpackOutputs(group, factors.front());
  if (task.op.getStatistics().empty())
    return;
  Expr first = group * task.simd.lanes;
  Expr count = min(task.rows - first, task.simd.lanes);
  forLoop(task.b, 0, count, 1, {}, [&](Expr lane) {
    task.storeStatistics(first + lane, space.highest.load({group, lane}),
                         space.sum.load({group, lane}));
  });
}

} // namespace

void emitLanesLoop(const Task &task) {
  Builder &b = task.b;
  Workspace space(task);

  forLoop(b, 0, space.groups, 1, {}, [&](Expr group) {
    space.packed.clearOutputs(group);
    Type lanes = VectorType::get(task.simd.lanes, b.getF32Type());
    space.storeState(Normalizer::init(b, lanes, 1), group);
  });

  task.forEachStep([&](const Step &step) {
    KeyWords keys = space.packed.packKeys(step.keys);
    ValueBounds values = space.packed.packValues(step.keys);
    space.visibility.evaluate(step.keys);

    // Q is packed late, so that fetching it overlaps the earlier panels.
    auto packQueries = [&](Expr group) {
      ifThen(step.isFirst, {}, [&] { space.packed.packQueries(group); });
    };
    forEachPanel(space, packQueries, [&](Blocking blocking, Expr firstGroup) {
      Panel panel(space, blocking, firstGroup, step);
      ifThen(panel.seesAnyKey(), {}, [&] {
        panel.multiplyKeys(keys);
        panel.applyScore();
        Rows rescale = panel.normalize(values.isModerate);
        panel.multiplyValues(rescale, values.isFinite);
      });
    });
  });

  forLoop(b, 0, space.groups, 1, {},
          [&](Expr group) { finishGroup(space, group); });
}

} // namespace attn::cpu
