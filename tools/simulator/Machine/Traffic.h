//===- Traffic.h - Counts bank conflicts and uncoalesced accesses ---------===//

#ifndef SIMULATOR_MACHINE_TRAFFIC_H
#define SIMULATOR_MACHINE_TRAFFIC_H

#include "PTX/Program.h"

namespace sim {

/// What the lanes of one instruction address, in a space that is not generic.
struct Request {
  Space space;
  Lanes<uint64_t> addresses;
  LaneMask lanes;
  unsigned size;
};

class Traffic {
public:
  void record(const Instruction &instruction, const Request &request);
  /// Appends a row to `path` for each instruction and space that was used.
  void append(const std::string &path, const Kernel &kernel) const;

private:
  struct Counts {
    uint64_t requests = 0, excess = 0, bytes = 0;
  };
  std::map<std::pair<const Instruction *, Space>, Counts> counts;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_TRAFFIC_H
