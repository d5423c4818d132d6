//===- Statement.cpp - An instruction as it is written --------------------===//

#include "PTX/Statement.h"

#include "PTX/Fault.h"

#include <algorithm>

using namespace sim;

std::optional<Type> sim::parseType(std::string_view name) {
  static const auto types = [] {
    std::map<std::string, Type, std::less<>> types = {
        {"pred", pred},
        {"f16", f16},
        {"f16x2", {Type::Float, 16, 2}},
        {"f32", f32},
        {"bf16", bf16},
        {"bf16x2", {Type::BFloat, 16, 2}},
        {"f64", f64},
        {"f32x2", {Type::Float, 32, 2}},
        {"s16x2", {Type::Signed, 16, 2}},
        {"u16x2", {Type::Unsigned, 16, 2}},
        {"e4m3", {Type::E4M3, 8}},
        {"e4m3x2", {Type::E4M3, 8, 2}},
        {"e5m2", {Type::E5M2, 8}},
        {"e5m2x2", {Type::E5M2, 8, 2}},
        {"tf32", tf32}};
    for (unsigned bits : {8, 16, 32, 64}) {
      types["b" + std::to_string(bits)] = {Type::Unsigned, bits};
      types["u" + std::to_string(bits)] = {Type::Unsigned, bits};
      types["s" + std::to_string(bits)] = {Type::Signed, bits};
    }
    return types;
  }();
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

Statement::Statement(Instruction &instruction, std::vector<Argument> arguments,
                     Target target)
    : instruction(instruction), arguments(std::move(arguments)),
      target(target) {
  std::string_view rest = instruction.opcode;
  for (size_t dot = 0; (dot = rest.rfind('.')) != std::string_view::npos;) {
    modifiers.insert(modifiers.begin(), rest.substr(dot + 1));
    rest = rest.substr(0, dot);
  }
  opcodeName = rest;
}

bool Statement::take(std::string_view modifier) {
  auto found = std::ranges::find(modifiers, modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

std::string_view Statement::takeAny(Words choices) {
  for (std::string_view choice : choices)
    if (take(choice))
      return choice;
  return {};
}

std::string_view Statement::takePrefixed(std::string_view prefix) {
  for (std::string_view modifier : modifiers)
    if (modifier.starts_with(prefix) && take(modifier))
      return modifier.substr(prefix.size());
  refuse();
}

void Statement::require(Words required) {
  for (std::string_view modifier : required)
    check(take(modifier));
}

void Statement::ignore(Words hints) {
  for (std::string_view hint : hints)
    take(hint);
}

Type Statement::takeType() {
  for (std::string_view modifier : modifiers)
    if (auto type = parseType(modifier); type && take(modifier))
      return *type;
  refuse();
}

Space Statement::takeSpace() {
  // A launch has no clusters, so each block is a cluster of its own.
  if (!takeAny({"shared", "shared::cta", "shared::cluster"}).empty())
    return Space::Shared;
  if (!takeAny({"global", "const"}).empty())
    return Space::Global;
  if (!takeAny({"param", "param::entry"}).empty())
    return Space::Param;
  return take("local") ? Space::Local : Space::Generic;
}

bool Statement::isFloat() const {
  auto type = modifiers.empty() ? std::nullopt : parseType(modifiers.back());
  return type && !type->isInteger();
}

const Argument &Statement::argument() {
  check(hasArgument());
  return arguments[nextArgument++];
}

std::vector<Operand> Statement::vector(size_t size) {
  const Argument &taken = argument();
  check(!taken.isAddress && taken.items.size() == size);
  return taken.items;
}

Operand Statement::scalar() { return vector(1).front(); }

uint64_t Statement::constant() {
  Operand operand = scalar();
  check(operand.kind == Operand::Immediate);
  return operand.value;
}

Address Statement::address(Space space) {
  const Argument &taken = argument();
  check(taken.isAddress && taken.items.size() == 1);
  return {space, taken.items.front(), taken.offset};
}

std::pair<Operand, Operand> Statement::pair() {
  const Argument &taken = argument();
  check(!taken.isAddress && taken.items.size() <= 2);
  return {taken.items[0], taken.items.size() == 2 ? taken.items[1] : Operand()};
}

void Statement::needsChip(unsigned version) const {
  if (target.version < version)
    fail("'{}' needs .target sm_{} or later", instruction.opcode, version);
}

void Statement::needsExactlyHopper() const {
  if (target.version != 90 || !target.specific)
    fail("'{}' needs .target sm_90a", instruction.opcode);
}

void Statement::check(bool supported) const {
  if (!supported)
    refuse();
}

void Statement::refuse() const {
  fail("unknown instruction '{}' with {} operands", instruction.opcode,
       arguments.size());
}
