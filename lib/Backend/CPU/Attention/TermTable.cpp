#include "lib/Backend/CPU/Attention/TermTable.h"

using namespace mlir;

namespace attn::cpu {

static bool isRowTerm(Dependence on) {
  return on.query && !on.key && (on.reads > 0 || on.hasFunction);
}

/// One read for a key is as cheap as a load from a table.
static bool isKeyTerm(Dependence on) {
  return on.key && !on.query && !on.head && (on.reads > 1 || on.hasFunction);
}

TermTable TermTable::ofRows(const Task &task) {
  return {task,
          {&task.op.getScore(), &task.op.getWeight()},
          task.schedule.getQueryTile(),
          isRowTerm};
}

TermTable TermTable::ofKeys(const Task &task) {
  return {task,
          {&task.op.getScore(), &task.op.getWeight()},
          task.schedule.getKeyTile(),
          isKeyTerm};
}

TermTable TermTable::ofMaskKeys(const Task &task) {
  return {task, &task.op.getMask(), task.schedule.getKeyTile(), isKeyTerm};
}

TermTable::TermTable(const Task &task, ArrayRef<Region *> regions,
                     int64_t positions, function_ref<bool(Dependence)> isWanted)
    : task(task) {
  for (Region *region : regions) {
    Dependences dependences(task.op, *region);
    for (Value term : dependences.findLargest([&](Value value) {
           return !dependences.of(value).score &&
                  isWanted(dependences.of(value));
         })) {
      // A vector of i1 would be loaded as packed bits.
      Type type = term.getType();
      parts[type.isInteger(1) ? task.b.getI32Type() : type].terms.push_back(
          term);
    }
  }
  int64_t lanes = task.simd.lanes;
  for (auto &[type, part] : parts)
    part.memory = Buffer::scratch(
        task.b, type,
        {llvm::divideCeil(positions, lanes), part.terms.size(), lanes});
}

void TermTable::fill(Expr position, ArrayRef<Expr> row, Expr key) const {
  int64_t lanes = task.simd.lanes;
  IRMapping known;
  for (const auto &[type, part] : parts)
    for (auto [i, term] : llvm::enumerate(part.terms))
      part.memory.store(inlineTerm(task.op, term, row, key, known).to(type),
                        {position / lanes, i, position % lanes});
}

void TermTable::fillRows(const Step &step) const {
  if (parts.empty())
    return;
  ifThen(step.isFirst, {}, [&] {
    forLoop(
        task.b, 0, roundUp(task.rows, task.simd.lanes), 1, {},
        [&](Expr row) { fill(row, task.coordinatesOf(row), step.keys.begin); });
  });
}

void TermTable::fillKeys(const Keys &keys) const {
  if (parts.empty())
    return;
  forLoop(task.b, 0, roundUp(keys.count, task.simd.lanes), 1, {},
          [&](Expr slot) { fill(slot, task.operands.origin, keys.at(slot)); });
}

void TermTable::recall(IRMapping &known, Region &region, Expr position,
                       bool wholeGroup) const {
  int64_t lanes = task.simd.lanes;
  for (const Part &part : llvm::make_second_range(parts))
    for (auto [i, stored] : llvm::enumerate(part.terms)) {
      Value term = stored;
      if (term.getParentRegion() != &region)
        continue;
      Expr value =
          wholeGroup
              ? part.memory.load({position / lanes, i, 0}, lanes)
              : part.memory.load({position / lanes, i, position % lanes});
      if (term.getType().isInteger(1))
        value = notEqual(value, 0);
      known.map(term, value.value());
    }
}

} // namespace attn::cpu
