//===- Warp.cpp - 32 threads that execute together ------------------------===//

#include "Machine/Warp.h"

#include "Machine/Block.h"
#include "PTX/Fault.h"

#include <utility>

using namespace sim;

Warp::Warp(Block &block, uint8_t index, LaneMask lanes,
           std::span<RegisterRow> rows)
    : Registers(rows), block(block), index(index),
      copies({Agent::Copies, index}), tensorStores({Agent::TensorStore, index}),
      products(block.launch.kernel.usesWgmma ? rows.size() : 0),
      localMemory(size_t{block.launch.kernel.localBytes} * warpSize),
      registerBudget(block.launch.registersPerThread()),
      kernel(block.launch.kernel), paths{{0, lanes}}, live(lanes) {
  synchronizeLanes();
}

bool Warp::run() {
  bool moved = false;
  try {
    for (size_t i = 0; i < paths.size() && !asleep;) {
      if (!step(paths[i])) {
        ++i;
        continue;
      }
      if (paths.size() > 1 || live == 0)
        joinPaths();
      moved = true;
      i = 0;
    }
  } catch (const Fault &fault) {
    fail("warp {}, PTX line {} ({}): {}", index, current->line, current->opcode,
         fault.what());
  }
  return moved;
}

/// Returns false if the path must wait.
bool Warp::step(Path &path) {
  current = &kernel.instructions[path.next];
  active = path.lanes;
  if (current->guard.kind != Operand::Sink) {
    LaneMask holds = readPredicate(current->guard);
    active &= current->guardNegated ? ~holds : holds;
  }

  if (active == 0) {
    ++path.next;
    return true;
  }
  if (current->kind == Instruction::Exit) {
    live &= ~active;
    path = {path.next + 1, path.lanes & ~active};
  } else if (current->kind == Instruction::Branch) {
    Path notTaken = {path.next + 1, path.lanes & ~active};
    path = {current->target, active};
    if (notTaken.lanes != 0)
      paths.push_back(notTaken);
  } else if (execute(path)) {
    ++path.next;
  } else {
    return false;
  }
  return true;
}

bool Warp::execute(const Path &path) {
  if (current->members.kind != Operand::Sink) {
    LaneMask members = readUniform(current->members, u32) & live;
    if ((members & ~path.lanes) != 0)
      return false;
    if (members != active)
      fail("lanes {:#010x} execute a collective of lanes {:#010x}", active,
           members);
  }
  if (kernel.usesWgmma && current->kind != Instruction::Wgmma)
    products.observe(*current);
  stalled = false;
  current->action(*this);
  return !stalled;
}

void Warp::joinPaths() {
  std::ranges::sort(paths, {}, &Path::next);
  for (size_t i = 1; i < paths.size(); ++i)
    if (paths[i].next == paths[i - 1].next)
      paths[i].lanes |= std::exchange(paths[i - 1].lanes, 0);
  std::erase_if(paths, [](Path path) { return path.lanes == 0; });
}

void Warp::noteSharedStore() {
  if (unsynchronized == 0) {
    tick();
    firstUnsynchronized = clock.latest(self());
  }
  unsynchronized |= active;
}

void Warp::synchronizeLanes() {
  unsynchronized &= ~active;
  clock.synchronizeLanes(index);
  tick();
}

Clock Warp::release() {
  Clock released = clock;
  unsynchronized &= ~active;
  if (unsynchronized != 0)
    released.forget(firstUnsynchronized);
  tick();
  return released;
}

std::string Warp::describeWait() const {
  std::string text;
  for (Path path : paths) {
    const Instruction &at = asleep ? *current : kernel.instructions[path.next];
    text +=
        fmt::format("\n  warp {}, lanes {:#010x}, waits at PTX line {} ({})",
                    index, path.lanes, at.line, at.opcode);
  }
  return text;
}
