//===- Addressing.h - From address operands to bytes ----------------------===//

#ifndef SIMULATOR_MACHINE_ADDRESSING_H
#define SIMULATOR_MACHINE_ADDRESSING_H

#include "Machine/Traffic.h"
#include "PTX/Statement.h"

namespace sim {

/// The generic address at which a space starts.
uint64_t windowOf(Space space);

/// What the active lanes address, `size` bytes each.
Request resolve(const Warp &warp, const Address &address, unsigned size);
/// The same, for an address that must be in `space`.
Request resolveIn(Space space, const Warp &warp, const Address &address,
                  unsigned size);

/// Adds the request to the report, if there is one.
void count(const Warp &warp, const Request &request);

enum class Direction : uint8_t { Read, Write };

/// One lane's bytes, after all the checks of their space.
std::byte *locate(Warp &warp, const Request &request, unsigned lane,
                  Direction direction);

void checkAlignment(uint64_t address, unsigned alignment);

} // namespace sim

#endif // SIMULATOR_MACHINE_ADDRESSING_H
