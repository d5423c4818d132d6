//===- Scopes.h - What the names in PTX stand for -------------------------===//

#ifndef SIMULATOR_PTX_SCOPES_H
#define SIMULATOR_PTX_SCOPES_H

#include "PTX/Program.h"

#include <string_view>
#include <unordered_map>

namespace sim {

/// The nested braces of one kernel. Inline PTX declares registers and labels of
/// its own in them, under names that repeat.
class Scopes {
public:
  explicit Scopes(Kernel &kernel);

  void open() { scopes.emplace_back(); }
  /// Points the branches made so far at this scope's labels.
  void close();
  bool empty() const { return scopes.empty(); }

  /// Declares `name`, or with a count `name0`, `name1` and so on.
  void declareRegisters(std::string_view name, Type type,
                        std::optional<uint32_t> count);
  void declareSymbol(std::string_view name, uint64_t address);
  std::optional<Operand> lookUp(std::string_view name);

  /// Both refer to the instruction that the kernel will get next.
  void declareLabel(std::string_view label);
  void addBranch(std::string_view label);

private:
  struct RegisterRange {
    Type type;
    uint32_t count;
  };
  struct Scope {
    std::unordered_map<std::string_view, Operand> operands;
    std::unordered_map<std::string_view, RegisterRange> ranges;
    std::unordered_map<std::string_view, uint32_t> labels;
    std::vector<std::pair<uint32_t, std::string_view>> branches;
  };

  Operand allocateRegister(Type type);

  Kernel &kernel;
  std::vector<Scope> scopes;
};

} // namespace sim

#endif // SIMULATOR_PTX_SCOPES_H
