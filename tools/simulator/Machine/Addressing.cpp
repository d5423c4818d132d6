//===- Addressing.cpp - From address operands to bytes --------------------===//

#include "Machine/Addressing.h"

#include "Machine/Block.h"
#include "PTX/Fault.h"

using namespace sim;

constexpr unsigned windowBits = 32;

uint64_t sim::windowOf(Space space) {
  return space == Space::Global ? 0
                                : static_cast<uint64_t>(space) << windowBits;
}

static Space spaceOf(uint64_t genericAddress) {
  for (Space space : {Space::Shared, Space::Local, Space::Param})
    if (genericAddress >> windowBits == windowOf(space) >> windowBits)
      return space;
  return Space::Global;
}

Request sim::resolve(const Warp &warp, const Address &address, unsigned size) {
  Request request{address.space, warp.read(address.base, u64), warp.active,
                  size};
  uint64_t offset = address.offset, mask = u64.mask();
  if (address.space == Space::Generic) {
    // Lanes in another space than the first will be out of bounds.
    request.space =
        spaceOf(request.addresses[std::countr_zero(warp.active)] + offset);
    offset -= windowOf(request.space);
  } else if (address.space != Space::Global) {
    mask = u32.mask();
  }
  for (uint64_t &each : request.addresses)
    each = (each + offset) & mask;
  return request;
}

Request sim::resolveIn(Space space, const Warp &warp, const Address &address,
                       unsigned size) {
  Request request = resolve(warp, address, size);
  if (request.space != space)
    fail("the address is in the wrong state space");
  return request;
}

void sim::count(const Warp &warp, const Request &request) {
  if (Traffic *traffic = warp.block.launch.traffic)
    traffic->record(warp.instruction(), request);
}

void sim::checkAlignment(uint64_t address, unsigned alignment) {
  if ((address & (alignment - 1)) != 0)
    fail("misaligned: {:#x} is not a multiple of {}", address, alignment);
}

static std::byte *locateIn(std::span<std::byte> bytes, uint64_t offset,
                           unsigned size, const char *name) {
  if (offset >= bytes.size() || offset + size > bytes.size())
    fail("out of bounds: {} bytes at offset {} of {} bytes of {}", size, offset,
         bytes.size(), name);
  return &bytes[offset];
}

std::byte *sim::locate(Warp &warp, const Request &request, unsigned lane,
                       Direction direction) {
  uint64_t address = request.addresses[lane];
  unsigned size = request.size;
  Block &block = warp.block;
  if (request.space == Space::Shared) {
    if (direction == Direction::Read)
      return block.shared.read(address, size, warp.laneAccess(lane),
                               warp.clock);
    warp.noteSharedStore();
    return block.shared.write(address, size, warp.laneAccess(lane), warp.clock);
  }

  checkAlignment(address, size);
  if (request.space == Space::Global)
    return block.launch.memory.find(address, size);
  if (request.space == Space::Local) {
    size_t bytes = block.launch.kernel.localBytes;
    return locateIn(std::span(warp.localMemory).subspan(lane * bytes, bytes),
                    address, size, "local memory");
  }
  if (direction == Direction::Write)
    fail("kernel parameters are read-only");
  return locateIn(block.launch.parameters, address, size, "parameters");
}
