//===- Statement.h - An instruction as it is written ----------------------===//

#ifndef SIMULATOR_PTX_STATEMENT_H
#define SIMULATOR_PTX_STATEMENT_H

#include "PTX/Program.h"

#include <initializer_list>
#include <string_view>

namespace sim {

/// One of `a`, `a|b`, `{a, b}`, `[a + offset]` and `[a, {b, c}]`.
struct Argument {
  std::vector<Operand> items;
  bool isAddress = false;
  uint64_t offset = 0;
};

struct Address {
  Space space;
  Operand base;
  uint64_t offset;
};

/// A decoder takes the modifiers and arguments that it understands. Whatever it
/// leaves makes the instruction unknown, so nothing is ignored by accident.
class Statement {
public:
  using Words = std::initializer_list<std::string_view>;

  Statement(Instruction &instruction, std::vector<Argument> arguments,
            Target target);

  /// The opcode without its modifiers: `ld` for `ld.global.b32`.
  std::string_view name() const { return opcodeName; }

  bool take(std::string_view modifier);
  /// Returns the first of `choices` that is present, or an empty string.
  std::string_view takeAny(Words choices);
  std::string_view takePrefixed(std::string_view prefix);
  void require(Words required);
  /// Drops modifiers that cannot change a result here, such as cache hints.
  void ignore(Words hints);
  Type takeType();
  Space takeSpace();
  /// Whether the last modifier is a floating-point type.
  bool isFloat() const;

  /// These take the arguments in order.
  bool hasArgument() const { return nextArgument < arguments.size(); }
  const Argument &argument();
  Operand scalar();
  uint64_t constant();
  std::vector<Operand> vector(size_t size);
  Address address(Space space);
  /// `a|b`, or `a` and a sink.
  std::pair<Operand, Operand> pair();

  void setKind(Instruction::Kind kind) { instruction.kind = kind; }
  void setCollective(Operand members = Operand::immediate(allLanes)) {
    instruction.members = members;
  }
  void needsChip(unsigned version) const;
  void needsHopper() const { needsChip(90); }
  void needsExactlyHopper() const;

  void check(bool supported) const;
  [[noreturn]] void refuse() const;
  void finish() const { check(modifiers.empty() && !hasArgument()); }

private:
  Instruction &instruction;
  std::string_view opcodeName;
  std::vector<std::string_view> modifiers;
  std::vector<Argument> arguments;
  size_t nextArgument = 0;
  Target target;
};

/// `name` has no leading dot.
std::optional<Type> parseType(std::string_view name);

} // namespace sim

#endif // SIMULATOR_PTX_STATEMENT_H
