#include "lib/Backend/CPU/Attention/Visibility.h"

#include "lib/Backend/CPU/Tables.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::cpu {

Visibility::Visibility(const Task &task)
    : task(task), b(task.b), lanes(task.simd.lanes),
      keyTerms(TermTable::ofMaskKeys(task)) {
  if (task.hasMask)
    words =
        Buffer::scratch(b, b.getI32Type(),
                        {llvm::divideCeil(task.schedule.getKeyTile(), lanes),
                         llvm::alignTo(task.schedule.getQueryTile(), lanes)});
}

void Visibility::evaluate(const Keys &keys) const {
  ifThen(keys.masked, {}, [&] {
    keyTerms.fillKeys(keys);
    forLoop(b, 0, roundUp(task.rows, lanes), 1, {}, [&](Expr row) {
      Exprs coordinates = task.coordinatesOf(row);
      Expr key = keys.begin + laneNumbers(b, lanes);
      forLoop(b, 0, keys.count, lanes, key, [&](Expr slot) {
        Expr first = keys.begin + slot.toI32();
        IRMapping known;
        keyTerms.recall(known, task.op.getMask(), slot, /*wholeGroup=*/true);
        Expr visible = inlineMask(task.op, coordinates, key,
                                  KeyLanesReader{first, lanes}, known);
        words.store(toBits(broadcast(visible, lanes)), {slot / lanes, row});
        key = key + lanes;
      });
    });
  });
}

Expr Visibility::existingBits(const Keys &keys, Expr firstSlot) const {
  return (1 << min(keys.count - firstSlot, lanes).toI32()) - 1;
}

Expr Visibility::loadWord(Expr group, Expr slot) const {
  return words.load({slot / lanes, group * lanes}, lanes);
}

SlotRange Visibility::rangeOf(const Keys &keys, Expr firstGroup,
                              int64_t groups) const {
  SlotRange range{indexConstant(b, 0), keys.count,
                  constant(b, b.getI1Type(), 0)};
  ifThen(keys.masked, {range}, [&] {
    std::swap(range.begin, range.end);
    forLoop(b, 0, keys.count, lanes, {range}, [&](Expr slot) {
      Expr any = loadWord(firstGroup, slot), all = any;
      for (int64_t group = 1; group < groups; ++group) {
        Expr word = loadWord(firstGroup + group, slot);
        any = any | word;
        all = all & word;
      }
      Expr existing = existingBits(keys, slot);
      range.hidesKeys =
          range.hidesKeys | !allOf(equal(all & existing, existing));

      Expr seen = reduce(vector::CombiningKind::OR, any) & existing;
      Expr below(b, math::CountTrailingZerosOp::create(b, seen.value()));
      Expr above(b, math::CountLeadingZerosOp::create(b, seen.value()));
      ifThen(notEqual(seen, 0), {range}, [&] {
        range.begin = min(range.begin, slot + below.toIndex());
        range.end = slot + (32 - above).toIndex();
      });
    });
  });
  return range;
}

Expr Visibility::isVisible(Expr group, Expr slot) const {
  Expr bit = 1 << (slot % lanes).toI32();
  return notEqual(loadWord(group, slot) & bit, 0);
}

} // namespace attn::cpu
