//===- Scopes.cpp - What the names in PTX stand for -----------------------===//

#include "PTX/Scopes.h"

#include "PTX/Fault.h"

#include <charconv>

using namespace sim;

Scopes::Scopes(Kernel &kernel) : kernel(kernel), scopes(1) {
  auto &operands = scopes.front().operands;
  for (uint32_t row = 0; row < specialRegisters.size(); ++row)
    operands[specialRegisters[row]] = {Operand::Narrow, row};
  operands["_"] = Operand();
}

void Scopes::close() {
  Scope closed = std::move(scopes.back());
  scopes.pop_back();
  for (auto [index, label] : closed.branches) {
    if (auto found = closed.labels.find(label); found != closed.labels.end())
      kernel.instructions[index].target = found->second;
    else if (scopes.empty())
      fail("unknown label '{}'", label);
    else
      scopes.back().branches.emplace_back(index, label);
  }
}

Operand Scopes::allocateRegister(Type type) {
  bool wide = type.bits == 64;
  Operand operand{wide ? Operand::Wide : Operand::Narrow, kernel.registerRows};
  kernel.registerRows += wide ? 2 : 1;
  return operand;
}

void Scopes::declareRegisters(std::string_view name, Type type,
                              std::optional<uint32_t> count) {
  if (count)
    scopes.back().ranges[name] = {type, *count};
  else
    scopes.back().operands[name] = allocateRegister(type);
}

void Scopes::declareSymbol(std::string_view name, uint64_t address) {
  scopes.back().operands[name] = Operand::immediate(address);
}

std::optional<Operand> Scopes::lookUp(std::string_view name) {
  std::string_view prefix =
      name.substr(0, name.find_last_not_of("0123456789") + 1);
  uint32_t index = UINT32_MAX;
  std::from_chars(prefix.end(), name.end(), index);
  for (size_t depth = scopes.size(); depth-- > 0;) {
    Scope &scope = scopes[depth];
    if (auto found = scope.operands.find(name); found != scope.operands.end())
      return found->second;
    // A range gets rows as it is used, so neighbours in time share the cache.
    auto range = scope.ranges.find(prefix);
    if (range != scope.ranges.end() && index < range->second.count)
      return scope.operands[name] = allocateRegister(range->second.type);
  }
  return std::nullopt;
}

void Scopes::declareLabel(std::string_view label) {
  if (!scopes.back().labels.emplace(label, kernel.instructions.size()).second)
    fail("label '{}' is defined twice", label);
}

void Scopes::addBranch(std::string_view label) {
  scopes.back().branches.emplace_back(kernel.instructions.size(), label);
}
