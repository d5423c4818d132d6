#include "lib/Backend/CPU/Attention/SplitOperands.h"

#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "lib/Backend/CPU/MicroKernel/Parts.h"

using namespace mlir;

namespace attn::cpu {

SplitOperands::SplitOperands(const Task &task, const PackedOperands &packed,
                             int64_t groups)
    : packed(packed), b(task.b), lanes(task.simd.lanes),
      keyPitch(pitchFor(packed.depth * leftPlanes)),
      valuePitch(pitchFor(indexConstant(b, packed.slots * leftPlanes))) {
  Type word = b.getF32Type();
  int64_t allGroups = llvm::divideCeil(task.schedule.getQueryTile(), lanes);
  queries =
      Buffer::scratch(b, word, {allGroups, packed.depth, rightPlanes * lanes});
  keys = Buffer::scratch(b, word, {packed.slots, keyPitch});
  values = Buffer::scratch(b, word, {packed.columns, valuePitch});
  weights =
      Buffer::scratch(b, word, {groups, packed.slots, rightPlanes * lanes});
  sums = Buffer::scratch(b, word, {groups, packed.columns, lanes});
  hasAllQueries = Buffer::scratch(b, b.getI1Type(), {allGroups});
  hasAllKeys = Buffer::scratch(b, b.getI1Type(), {1});
}

Place SplitOperands::keyAt(Expr slot, Expr word) const {
  return {keys, {slot, word * leftPlanes}, keyPitch};
}

Place SplitOperands::queriesAt(Expr group, Expr word) const {
  return {queries, {group, word, 0}, rightPlanes * lanes};
}

Place SplitOperands::valueAt(Expr column, Expr slot) const {
  return {values, {column, slot * leftPlanes}, valuePitch};
}

Place SplitOperands::weightsAt(int64_t group, Expr slot) const {
  return {weights, {group, slot, 0}, rightPlanes * lanes};
}

Place SplitOperands::sumsAt(Expr column, int64_t group) const {
  return {sums, {group, column, 0}, lanes};
}

void SplitOperands::store(ArrayRef<Expr> planes, const Place &place) const {
  for (auto [i, plane] : llvm::enumerate(planes))
    place.buffer.store(plane, place.after(i * lanes).indices);
}

Expr SplitOperands::splitAll(Expr rows, Expr words, int64_t step,
                             function_ref<Expr(Expr, Expr)> load,
                             function_ref<void(Expr, Expr, Expr)> put) const {
  Expr hasAll = broadcast(constant(b, b.getI1Type(), 1), lanes);
  forLoop(b, 0, rows, 1, hasAll, [&](Expr row) {
    forLoop(b, 0, words, step, hasAll, [&](Expr word) {
      Expr x = load(row, word), fits = isSplittable(x);
      put(select(fits, x, 0), row, word);
      hasAll = hasAll & fits;
    });
  });
  return allOf(hasAll);
}

void SplitOperands::splitQueries(Expr group) const {
  Expr hasAll = splitAll(
      group.like(1), packed.depth, 1,
      [&](Expr, Expr word) {
        return packed.queries.load({group, word, 0}, lanes);
      },
      [&](Expr x, Expr, Expr word) {
        store(splitRight(x), queriesAt(group, word));
      });
  hasAllQueries.store(hasAll, {group});
}

void SplitOperands::splitKeys(const KeyWords &words, const Keys &tile) const {
  Expr hasAll = splitAll(
      roundUp(tile.count, tilesAcrossBlock * tileSide), packed.depth, lanes,
      [&](Expr slot, Expr word) {
        return words.memory.load({words.first + slot * packed.depth + word},
                                 lanes);
      },
      [&](Expr x, Expr slot, Expr word) {
        store(splitLeft(x), keyAt(slot, word));
      });
  hasAllKeys.store(hasAll, {0});
}

Expr SplitOperands::splitValues(const Keys &tile) const {
  return splitAll(
      packed.columns, tile.count, lanes,
      [&](Expr column, Expr slot) {
        return packed.transposedValues.load({column, slot}, lanes);
      },
      [&](Expr x, Expr column, Expr slot) {
        store(splitLeft(x), valueAt(column, slot));
      });
}

void SplitOperands::splitWeights(const Buffer &from, Expr begin, Expr end,
                                 int64_t groups) const {
  forLoop(b, begin, end, 1, {}, [&](Expr slot) {
    for (int64_t group = 0; group < groups; ++group)
      store(splitRight(from.load({slot, group, 0}, lanes)),
            weightsAt(group, slot));
  });
}

void SplitOperands::completeScores(const KeyWords &words,
                                   const Segment &segment,
                                   const Buffer &products, Expr begin, Expr end,
                                   Expr firstGroup, int64_t groups) const {
  auto completeGroup = [&](Expr group, Expr slot) {
    Expr sum = floatVector(b, lanes, 0);
    forLoop(b, segment.begin, segment.end, 1, sum, [&](Expr word) {
      Expr query = packed.queries.load({firstGroup + group, word, 0}, lanes);
      Expr key = broadcast(
          words.memory.load({words.first + slot * packed.depth + word}), lanes);
      Expr isDone = isSplittable(query);
      isDone = isDone & isSplittable(key);
      sum = select(isDone, sum, fma(query, key, sum));
    });
    products.store(products.load({slot, group, 0}, lanes) + sum,
                   {slot, group, 0});
  };
  forLoop(b, 0, groups, 1, {}, [&](Expr group) {
    Expr hasAll = hasAllKeys.load({0});
    hasAll = hasAll & hasAllQueries.load({firstGroup + group});
    forLoop(b, begin, select(hasAll, begin, end), 1, {},
            [&](Expr slot) { completeGroup(group, slot); });
  });
}

} // namespace attn::cpu
