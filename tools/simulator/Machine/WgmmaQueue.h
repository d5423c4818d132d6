//===- WgmmaQueue.h - A warp's products in flight -------------------------===//

#ifndef SIMULATOR_MACHINE_WGMMAQUEUE_H
#define SIMULATOR_MACHINE_WGMMAQUEUE_H

#include "PTX/Program.h"

#include <span>

namespace sim {

/// A product is computed when it is issued, but it owns its registers until its
/// wait: any other use of them before then is a fault.
class WgmmaQueue {
public:
  explicit WgmmaQueue(uint32_t registerRows) : rows(registerRows) {}

  /// The number of products so far, which is the time of the last.
  uint32_t issued() const { return issuedCount; }

  void fence() { ++fences; }
  void issue(std::span<const Operand> accumulators,
             std::span<const Operand> fragmentsOfA);
  void commit() { groupEnds.push_back(issuedCount); }
  /// The time of the last product outside the latest `kept` groups.
  uint32_t awaited(uint32_t kept) const;
  void retire(uint32_t time) { retired = std::max(retired, time); }

  /// Checks and notes the registers of an instruction that is not a wgmma.
  void observe(const Instruction &instruction);

private:
  struct Row {
    /// The last product that took this register.
    uint32_t owner = 0;
    /// How many fences there had been when another instruction last used it.
    uint32_t fencesAtUse = 0;
  };

  void checkRetired(Operand operand) const;

  std::vector<Row> rows;
  std::vector<uint32_t> groupEnds;
  uint32_t issuedCount = 0, retired = 0, fences = 0;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_WGMMAQUEUE_H
