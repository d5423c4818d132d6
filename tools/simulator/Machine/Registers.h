//===- Registers.h - A warp's registers -----------------------------------===//

#ifndef SIMULATOR_MACHINE_REGISTERS_H
#define SIMULATOR_MACHINE_REGISTERS_H

#include "PTX/Program.h"

#include <span>

namespace sim {

using RegisterRow = Lanes<uint32_t>;

/// Reads give a value for every lane; writes change only the active lanes.
class Registers {
public:
  explicit Registers(std::span<RegisterRow> rows) : rows(rows) {}

  /// The low 32 bits.
  Lanes<uint32_t> read32(Operand operand) const;
  void write32(Operand operand, const Lanes<uint32_t> &values);

  /// Extended from `type` to 64 bits, by sign if it has one.
  Lanes<uint64_t> read(Operand operand, Type type) const;
  void write(Operand operand, const Lanes<uint64_t> &values);

  /// `Real` is double for f64 and float for the rest. `element` picks one half
  /// of a packed type.
  template <typename Real>
  Lanes<Real> readReal(Operand operand, Type type, unsigned element = 0) const;

  LaneMask readPredicate(Operand operand) const;
  /// A value that all active lanes must agree on.
  uint64_t readUniform(Operand operand, Type type) const;

  LaneMask active = allLanes;

private:
  Lanes<uint64_t> readWide(Operand operand) const;

  std::span<RegisterRow> rows;
};

/// Extends the low bits of each value, as `Registers::read` does.
Lanes<uint64_t> extend(const Lanes<uint64_t> &values, Type type);

/// The bits of each value, rounded to one element of `type`.
Lanes<uint32_t> encode(const Lanes<float> &values, Type type);

} // namespace sim

#endif // SIMULATOR_MACHINE_REGISTERS_H
