//===- Parser.cpp - Reads a PTX module ------------------------------------===//

#include "PTX/Parser.h"

#include "Instructions/Decoders.h"
#include "Machine/GlobalMemory.h"
#include "PTX/Fault.h"
#include "PTX/Lexer.h"
#include "PTX/Scopes.h"

#include <charconv>
#include <cstring>

using namespace sim;

namespace {

struct Variable {
  std::string_view name;
  uint32_t elementSize = 0, size = 0, alignment = 0;
};

/// Gives `variable` a place at the end of a space that is `used` bytes long.
uint32_t place(const Variable &variable, uint32_t &used) {
  uint32_t offset =
      (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  used = offset + variable.size;
  return offset;
}

Type parseDottedType(Lexer &lexer) {
  std::string_view word = lexer.next();
  if (auto type = parseType(word.substr(1)))
    return *type;
  fail("unknown type '{}'", word);
}

/// `.align 16 .b8 name[size]`, where a missing size is zero.
Variable parseVariable(Lexer &lexer) {
  Variable variable;
  if (lexer.accept(".align"))
    variable.alignment = lexer.number();
  variable.size = variable.elementSize = parseDottedType(lexer).bytes();
  variable.alignment = std::max({variable.alignment, variable.size, 1U});
  if (lexer.accept(".ptr")) {
    lexer.accept(".global");
    if (lexer.accept(".align"))
      lexer.number();
  }
  variable.name = lexer.next();
  if (lexer.accept("[")) {
    variable.size *= lexer.atNumber() ? lexer.number() : 0;
    lexer.expect("]");
  }
  return variable;
}

/// What a kernel can see of its module.
struct ModuleScope {
  Target target;
  std::map<std::string_view, uint64_t> globals;
  std::map<std::string_view, Variable> shared;
};

class KernelParser {
public:
  KernelParser(Lexer &lexer, const ModuleScope &module, Kernel &kernel)
      : lexer(lexer), module(module), kernel(kernel), scopes(kernel) {}

  void parse() {
    parseParameters();
    while (!lexer.accept("{"))
      parseLaunchBound();
    while (!scopes.empty())
      parseBodyItem();
    Instruction &end = kernel.instructions.emplace_back();
    end.kind = Instruction::Exit;
  }

private:
  void parseParameters() {
    lexer.expect("(");
    while (!lexer.accept(")")) {
      lexer.expect(".param");
      Variable variable = parseVariable(lexer);
      uint32_t offset = place(variable, kernel.parameterBytes);
      kernel.parameters.push_back({offset, variable.size});
      scopes.declareSymbol(variable.name, offset);
      lexer.accept(",");
    }
  }

  Dim3 parseDim3() {
    Dim3 dim;
    dim.x = lexer.number();
    dim.y = lexer.accept(",") ? lexer.number() : 1;
    dim.z = lexer.accept(",") ? lexer.number() : 1;
    return dim;
  }

  void parseLaunchBound() {
    std::string_view word = lexer.next();
    if (word == ".reqntid")
      kernel.requiredThreads = parseDim3();
    else if (word == ".maxntid")
      kernel.maxThreads = parseDim3();
    else if (word == ".minnctapersm")
      kernel.minBlocksPerSM = lexer.number();
    else if (word == ".maxnreg")
      kernel.maxRegisters = lexer.number();
    else
      fail("unknown directive '{}'", word);
  }

  void parseBodyItem() {
    if (lexer.accept("{")) {
      scopes.open();
    } else if (lexer.accept("}")) {
      scopes.close();
    } else if (lexer.peek() == ".loc" || lexer.peek() == ".pragma") {
      lexer.skipLine();
    } else if (lexer.accept(".reg")) {
      parseRegisters();
    } else if (lexer.accept(".shared")) {
      Variable variable = parseVariable(lexer);
      scopes.declareSymbol(variable.name, placeShared(variable));
      lexer.expect(";");
    } else if (lexer.accept(".local")) {
      Variable variable = parseVariable(lexer);
      scopes.declareSymbol(variable.name, place(variable, kernel.localBytes));
      lexer.expect(";");
    } else if (!lexer.accept(";")) {
      parseLabelOrInstruction();
    }
  }

  void parseRegisters() {
    Type type = parseDottedType(lexer);
    do {
      std::string_view name = lexer.next();
      std::optional<uint32_t> count;
      if (lexer.accept("<")) {
        count = lexer.number();
        lexer.expect(">");
      }
      scopes.declareRegisters(name, type, count);
    } while (lexer.accept(","));
    lexer.expect(";");
  }

  /// Dynamic shared memory, which has no size, starts after all the rest.
  uint32_t placeShared(const Variable &variable) {
    if (hasDynamicShared && variable.size != 0)
      fail("'{}' is first used after dynamic shared memory", variable.name);
    hasDynamicShared = variable.size == 0;
    return sharedBase + place(variable, kernel.staticSharedBytes);
  }

  Operand parseOperand() {
    if (lexer.atNumber())
      return Operand::immediate(lexer.number());
    std::string_view name = lexer.next();
    if (auto operand = scopes.lookUp(name))
      return *operand;
    if (module.globals.contains(name))
      return Operand::immediate(module.globals.at(name));
    if (!module.shared.contains(name))
      fail("unknown name '{}'", name);
    if (!placedShared.contains(name))
      placedShared[name] = placeShared(module.shared.at(name));
    return Operand::immediate(placedShared[name]);
  }

  void parseItems(Argument &argument) {
    bool braced = lexer.accept("{");
    do
      argument.items.push_back(parseOperand());
    while (lexer.accept(braced ? "," : "|"));
    if (braced)
      lexer.expect("}");
  }

  Argument parseArgument() {
    Argument argument;
    argument.isAddress = lexer.accept("[");
    parseItems(argument);
    if (!argument.isAddress)
      return argument;
    if (lexer.accept("+"))
      argument.offset = lexer.number();
    if (lexer.accept(","))
      parseItems(argument);
    lexer.expect("]");
    return argument;
  }

  void parseLabelOrInstruction() {
    Instruction instruction;
    if (lexer.accept("@")) {
      instruction.guardNegated = lexer.accept("!");
      instruction.guard = parseOperand();
    }
    std::string_view word = lexer.next();
    if (lexer.accept(":")) {
      scopes.declareLabel(word);
      return;
    }
    instruction.opcode = word;
    instruction.line = lexer.line();
    if (word == "bra" || word == "bra.uni") {
      instruction.kind = Instruction::Branch;
      scopes.addBranch(lexer.next());
    } else if (word == "ret" || word == "exit") {
      instruction.kind = Instruction::Exit;
    } else {
      parseAndDecode(instruction);
    }
    lexer.expect(";");
    kernel.usesWgmma |= instruction.kind == Instruction::Wgmma;
    kernel.instructions.push_back(std::move(instruction));
  }

  void parseAndDecode(Instruction &instruction) {
    std::vector<Argument> arguments;
    if (lexer.peek() != ";") {
      do
        arguments.push_back(parseArgument());
      while (lexer.accept(","));
    }
    for (const Argument &argument : arguments)
      for (Operand operand : argument.items)
        instruction.operands.push_back(operand);
    Statement statement(instruction, std::move(arguments), module.target);
    instruction.action = decode(statement);
  }

  Lexer &lexer;
  const ModuleScope &module;
  Kernel &kernel;
  Scopes scopes;
  std::map<std::string_view, uint32_t> placedShared;
  bool hasDynamicShared = false;
};

class ModuleParser {
public:
  ModuleParser(Lexer &lexer, GlobalMemory &memory)
      : lexer(lexer), memory(memory) {}

  Module parse() {
    lexer.expect(".version");
    lexer.next();
    parseTarget();
    lexer.expect(".address_size");
    lexer.expect("64");
    while (!lexer.atEnd())
      parseDirective();
    return std::move(module);
  }

private:
  void parseTarget() {
    lexer.expect(".target");
    std::string_view name = lexer.next();
    if (!name.starts_with("sm_"))
      fail("unknown target '{}'", name);
    std::from_chars(name.begin() + 3, name.end(), scope.target.version);
    scope.target.specific = name.ends_with('a');
    module.target = scope.target;
  }

  void parseDirective() {
    if (lexer.peek() == ".file") {
      lexer.skipLine();
      return;
    }
    std::string_view word = lexer.next();
    if (word == ".entry") {
      std::string name(lexer.next());
      Kernel &kernel = module.kernels[name];
      kernel.name = name;
      KernelParser(lexer, scope, kernel).parse();
    } else if (word == ".shared") {
      Variable variable = parseVariable(lexer);
      scope.shared[variable.name] = variable;
      lexer.expect(";");
    } else if (word == ".global" || word == ".const") {
      parseGlobal();
    } else if (word == ".section") {
      while (lexer.next() != "}") {
      }
    } else if (word == ".func") {
      fail("calls are not simulated: inline or define this function");
    } else if (word != ".visible" && word != ".extern" && word != ".weak") {
      fail("unknown directive '{}'", word);
    }
  }

  void parseGlobal() {
    Variable variable = parseVariable(lexer);
    uint64_t address = memory.reserve();
    memory.allocate(address, variable.size);
    scope.globals[variable.name] = address;
    std::memset(memory.find(address, variable.size), 0, variable.size);
    if (lexer.accept("=")) {
      bool braced = lexer.accept("{");
      do {
        uint64_t value = lexer.number();
        std::memcpy(memory.find(address, variable.elementSize), &value,
                    variable.elementSize);
        address += variable.elementSize;
      } while (lexer.accept(","));
      if (braced)
        lexer.expect("}");
    }
    lexer.expect(";");
  }

  Lexer &lexer;
  GlobalMemory &memory;
  ModuleScope scope;
  Module module;
};

} // namespace

Module sim::parseModule(std::string_view text, GlobalMemory &memory) {
  Lexer lexer(text);
  try {
    return ModuleParser(lexer, memory).parse();
  } catch (const Fault &fault) {
    fail("PTX line {}: {}", lexer.line(), fault.what());
  }
}
