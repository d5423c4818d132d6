//===- Program.h - A decoded PTX module -----------------------------------===//

#ifndef SIMULATOR_PTX_PROGRAM_H
#define SIMULATOR_PTX_PROGRAM_H

#include "PTX/Types.h"

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sim {

class Warp;

/// A register file is made of rows of 32 bits a lane. Predicates and registers
/// of up to 32 bits are narrow and take one row; wide registers take two.
struct Operand {
  enum Kind : uint8_t { Immediate, Narrow, Wide, Sink };

  Kind kind = Sink;
  uint32_t row = 0;
  uint64_t value = 0;

  static Operand immediate(uint64_t value) { return {Immediate, 0, value}; }
  bool isRegister() const { return kind == Narrow || kind == Wide; }
};

/// The special registers, which take the first rows in this order.
constexpr std::array specialRegisters = {
    "%tid.x",    "%tid.y",    "%tid.z",   "%ntid.x",  "%ntid.y",
    "%ntid.z",   "%ctaid.x",  "%ctaid.y", "%ctaid.z", "%nctaid.x",
    "%nctaid.y", "%nctaid.z", "%laneid"};

enum class Space : uint8_t { Generic, Shared, Local, Param, Global };

/// What an instruction does to the active lanes of a warp.
using Action = std::function<void(Warp &)>;

struct Instruction {
  enum Kind : uint8_t { Plain, Move, Wgmma, Branch, Exit };

  Kind kind = Plain;
  bool guardNegated = false;
  Operand guard;
  /// For a collective, the mask of the lanes that must execute it together.
  Operand members;
  Action action;
  /// For a branch, the index of its destination.
  uint32_t target = 0;
  uint32_t line = 0;
  std::vector<Operand> operands;
  std::string opcode;
};

struct Dim3 {
  uint32_t x = 1, y = 1, z = 1;

  uint64_t count() const { return uint64_t{x} * y * z; }
  Dim3 coordinates(uint64_t index) const {
    return {static_cast<uint32_t>(index % x),
            static_cast<uint32_t>(index / x % y),
            static_cast<uint32_t>(index / x / y)};
  }
  bool operator==(const Dim3 &) const = default;
};

/// The first kilobyte of a block's shared memory belongs to the system.
constexpr uint32_t sharedBase = 1024;

struct Kernel {
  struct Parameter {
    uint32_t offset, size;
  };

  std::string name;
  std::vector<Instruction> instructions;
  std::vector<Parameter> parameters;
  uint32_t parameterBytes = 0;
  uint32_t staticSharedBytes = 0;
  uint32_t localBytes = 0;
  uint32_t registerRows = specialRegisters.size();
  bool usesWgmma = false;

  std::optional<Dim3> requiredThreads, maxThreads;
  std::optional<uint32_t> minBlocksPerSM, maxRegisters;
  /// Set by cuFuncSetAttribute, to pass the default limit.
  std::optional<uint32_t> dynamicSharedLimit;
};

struct Target {
  /// 90 for sm_90 and sm_90a.
  unsigned version = 0;
  /// Whether the code uses features that later chips need not have: sm_90a.
  bool specific = false;
};

struct Module {
  Target target;
  std::map<std::string, Kernel, std::less<>> kernels;
};

} // namespace sim

#endif // SIMULATOR_PTX_PROGRAM_H
