//===- WgmmaQueue.cpp - A warp's products in flight -----------------------===//

#include "Machine/WgmmaQueue.h"

#include "PTX/Fault.h"

using namespace sim;

void WgmmaQueue::issue(std::span<const Operand> accumulators,
                       std::span<const Operand> fragmentsOfA) {
  ++issuedCount;
  for (std::span<const Operand> operands : {accumulators, fragmentsOfA})
    for (Operand operand : operands) {
      if (!operand.isRegister())
        continue;
      Row &row = rows[operand.row];
      if (row.fencesAtUse == fences)
        fail("missing wgmma.fence between this and the last use of its "
             "registers");
      row.owner = issuedCount;
    }
}

uint32_t WgmmaQueue::awaited(uint32_t kept) const {
  return kept < groupEnds.size() ? groupEnds[groupEnds.size() - 1 - kept] : 0;
}

void WgmmaQueue::checkRetired(Operand operand) const {
  if (rows[operand.row].owner > retired)
    fail("missing wgmma.wait_group: a wgmma in flight owns this register");
}

void WgmmaQueue::observe(const Instruction &instruction) {
  // LLVM surrounds inline PTX with copies that ptxas removes, so a copy is
  // another name for its source and not a use of it.
  if (instruction.kind == Instruction::Move) {
    Operand to = instruction.operands[0], from = instruction.operands[1];
    Row source = from.isRegister() ? rows[from.row] : Row();
    if (source.owner <= retired)
      checkRetired(to);
    rows[to.row] = source;
    return;
  }
  for (Operand operand : instruction.operands) {
    if (!operand.isRegister())
      continue;
    checkRetired(operand);
    rows[operand.row].fencesAtUse = fences;
  }
}
