// The `lanes` key loop, for many queries.
//
// Queries lie along the vector lanes, so softmax needs no shuffle, and both
// products multiply a vector of queries by one broadcast element of K or V.
// A *group* is one vector of queries, and a *panel* is as many groups as a
// register tile is wide. The panels of a task take turns at each key tile.

#include "lib/Codegen/CPU/Packing.h"
#include "lib/Codegen/CPU/Tables.h"
#include "lib/Codegen/CPU/Visibility.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Fewer sums than this would wait for one another in the FMA pipelines.
constexpr int64_t leastSums = 8;
constexpr int64_t mostPanelGroups = 4;

/// The shape of a register tile: keys or columns of V, by groups.
struct Blocking {
  int64_t rows, groups;
};

/// The widest panel that fits the registers and divides a whole query tile.
Blocking wideBlocking(const Task &task) {
  int64_t rows = task.schedule.registerRows;
  int64_t groups = std::clamp<int64_t>((task.simd.registers - 1) / (rows + 1),
                                       1, mostPanelGroups);
  while (llvm::divideCeil(task.schedule.queryTile, task.simd.lanes) % groups)
    --groups;
  return {rows, groups};
}

/// For the groups left over in a ragged query tile. Its rows are a multiple of
/// the wide panel's, and even.
Blocking narrowBlocking(const Task &task) {
  int64_t rows = std::lcm<int64_t>(task.schedule.registerRows, 2);
  return {static_cast<int64_t>(llvm::alignTo(leastSums, rows)), 1};
}

/// What the panels of a task share.
struct Workspace {
  explicit Workspace(const Task &task)
      : task(task), wide(wideBlocking(task)), narrow(narrowBlocking(task)),
        packed(task, narrow.rows), visibility(task),
        groups(ceilDiv(task.rows, task.simd.lanes)) {
    int64_t lanes = task.simd.lanes;
    int64_t mostGroups = llvm::divideCeil(task.schedule.queryTile, lanes);
    int64_t slots = llvm::alignTo(task.schedule.keyTile, narrow.rows);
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
    range.begin = range.begin / space.narrow.rows * space.narrow.rows;
  }

  Expr seesAnyKey() const { return seesKeys; }

  /// scores = Q Kᵀ
  void multiplyKeys() {
    resetTop();
    forLoop(b, range.begin, range.end, blocking.rows, {top}, [&](Expr slot) {
      prefetch(slot);
      RegisterTile tile(b, blocking.rows, blocking.groups, lanes);
      tile.accumulate(
          0, packed.depth, 1,
          [&](int64_t i, Expr word) {
            return packed.keys.load({slot + i, word});
          },
          [&](int64_t group, Expr word) {
            return packed.queries.load({firstGroup + group, word, 0}, lanes);
          },
          [&](Expr key, Expr query, Expr sum) {
            return packed.format.multiplyAdd(key, query, sum);
          });
      tile.forEach([&](int64_t i, int64_t group, Expr sum) {
        putScore(sum * packed.remainingScale, slot + i, group);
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

  void applyMask() {
    ifThen(range.hidesKeys, {top}, [&] {
      rewriteScores([&](Expr score, Expr slot, int64_t group) {
        return select(space.visibility.isVisible(firstGroup + group, slot),
                      score, task.hidden);
      });
    });
  }

  Rows maxOfRows(const Rows &floor) override {
    Rows result;
    for (auto [before, now] : llvm::zip_equal(floor, top))
      result.push_back(higher(before, now));
    return result;
  }

  Rows weighAndSum(const Rows &sums,
                   function_ref<Expr(Expr, size_t)> weigh) override {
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
          weights.push_back(weigh(loadScore(slot + i, group), group));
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

  /// outputs = outputs · rescale + weights V. Unless `finite`, V may hold a NaN
  /// or an infinity, which must not reach the rows that cannot see it.
  void multiplyValues(const Rows &rescale, Expr finite) const {
    const WordFormat &format = packed.format;
    Expr careful = !finite & (task.hasScore ? finite.like(1) : range.hidesKeys);
    ifThen(
        careful, {},
        [&] {
          addValues(1, rescale, [&](Expr value, Expr weight, Expr sum) {
            return format.multiplyAdd(format.dropUnweighted(value, weight),
                                      weight, sum);
          });
        },
        [&] {
          addValues(blocking.rows, rescale,
                    [&](Expr value, Expr weight, Expr sum) {
                      return format.multiplyAdd(value, weight, sum);
                    });
        });
  }

private:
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

  void rewriteScores(function_ref<Expr(Expr, Expr, int64_t)> rewrite) {
    resetTop();
    forLoop(b, range.begin, range.end, 1, {top}, [&](Expr slot) {
      for (int64_t group = 0; group < blocking.groups; ++group)
        putScore(rewrite(loadScore(slot, group), slot, group), slot, group);
    });
  }

  void addValues(int64_t columns, const Rows &rescale,
                 RegisterTile::MultiplyAdd multiplyAdd) const {
    int64_t perWord = packed.format.elements();
    Expr begin = range.begin / perWord, end = ceilDiv(range.end, perWord);
    forLoop(b, 0, task.value.width, columns, {}, [&](Expr column) {
      RegisterTile tile(b, columns, blocking.groups, lanes);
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

  /// Spreads the requests for what is needed next evenly over the products.
  void prefetch(Expr slot) const {
    Expr firstRow = firstGroup * lanes;
    ifThen(step.isFirst, {}, [&] {
      forShareOfRows(firstRow + blocking.groups * lanes, slot, [&](Expr row) {
        task.query.prefetch(task.queryRow(row));
      });
    });
    ifThen(
        step.isLast, {},
        [&] {
          forShareOfRows(firstRow, slot, [&](Expr row) {
            task.output.prefetch(task.outputRow(row));
          });
        },
        [&] {
          forShareOfNextKeys(slot, [&](Expr key) {
            task.key.prefetch(task.operands.keyOffset(key));
            task.value.prefetch(task.operands.valueOffset(key));
          });
        });
  }

  /// The blocks of slots divide a panel's rows among them.
  void forShareOfRows(Expr first, Expr slot,
                      function_ref<void(Expr)> visit) const {
    int64_t height = blocking.groups * lanes;
    auto rowAt = [&](Expr at) {
      return min(first + min(at * height / range.end, height), task.rows);
    };
    forLoop(b, rowAt(slot), rowAt(slot + blocking.rows), 1, {}, visit);
  }

  /// The panels divide each block of slots among them.
  void forShareOfNextKeys(Expr slot, function_ref<void(Expr)> visit) const {
    auto slotAt = [&](Expr group) {
      return min(slot + group * blocking.rows / space.groups, step.next.count);
    };
    forLoop(b, slotAt(firstGroup), slotAt(firstGroup + blocking.groups), 1, {},
            [&](Expr next) { visit(step.next.begin + next.toI32()); });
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
  if (!task.op.getRowMax())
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
  Normalizer normalizer = task.normalizer(space.packed.format.elementType(b));

  forLoop(b, 0, space.groups, 1, {}, [&](Expr group) {
    space.packed.clearOutputs(group);
    Type lanes = VectorType::get(task.simd.lanes, b.getF32Type());
    space.storeState(Normalizer::init(b, lanes, 1), group);
  });

  task.forEachStep([&](const Step &step) {
    space.packed.packKeys(step.keys);
    Expr finite = space.packed.packValues(step.keys);
    space.visibility.evaluate(step.keys);

    // Q is packed late, so that fetching it overlaps the earlier panels.
    auto packQueries = [&](Expr group) {
      ifThen(step.isFirst, {}, [&] { space.packed.packQueries(group); });
    };
    forEachPanel(space, packQueries, [&](Blocking blocking, Expr firstGroup) {
      Panel panel(space, blocking, firstGroup, step);
      ifThen(panel.seesAnyKey(), {}, [&] {
        panel.multiplyKeys();
        panel.applyScore();
        panel.applyMask();
        SoftmaxState state = space.loadState(firstGroup, blocking.groups);
        Rows rescale = normalizer.step(panel, state);
        space.storeState(state, firstGroup);
        panel.multiplyValues(rescale, finite);
      });
    });
  });

  forLoop(b, 0, space.groups, 1, {},
          [&](Expr group) { finishGroup(space, group); });
}

} // namespace attn::cpu
