//===- SharedMemory.cpp - A block's shared memory and its history ---------===//

#include "Machine/SharedMemory.h"

#include "PTX/Fault.h"
#include "PTX/Program.h"

using namespace sim;

static std::string describe(Access access, const char *verb) {
  unsigned index = access.event.agent.index;
  auto who = [&]() -> std::string {
    switch (access.event.agent.kind) {
    case Agent::Threads:
      return fmt::format("warp {}", index);
    case Agent::Copies:
      return fmt::format("a cp.async of warp {}", index);
    case Agent::TensorStore:
      return fmt::format("a TMA store of warp {}", index);
    case Agent::Wgmma:
      return fmt::format("a wgmma of warpgroup {}", index);
    default:
      return "a TMA load";
    }
  };
  return fmt::format("the {} by {} on line {}", verb, who(), access.line);
}

[[noreturn]] static void reportRace(uint64_t address, Access earlier,
                                    const char *verb) {
  fail("race on shared memory at offset {}: no wait or barrier orders this "
       "after {}",
       address - sharedBase, describe(earlier, verb));
}

static void checkAfterWrite(uint64_t address, Access write, Access access,
                            const Clock &clock) {
  if (!clock.knows(write.event))
    reportRace(address, write, "write");
  if (access.event.agent.usesAsyncProxy() &&
      !write.event.agent.usesAsyncProxy() && !clock.knowsFenced(write.event))
    fail("missing fence.proxy.async after {} to shared memory at offset {}",
         describe(write, "write"), address - sharedBase);
}

SharedMemory::SharedMemory(uint32_t size)
    : bytes(size), chunks((size + chunkSize - 1) / chunkSize) {}

void SharedMemory::reset() {
  for (Chunk &chunk : chunks) {
    chunk.resize(1);
    chunk.front().write = {};
    chunk.front().reads.clear();
  }
}

std::span<SharedMemory::History> SharedMemory::histories(uint64_t address,
                                                         unsigned size) {
  uint64_t offset = address - sharedBase;
  if (offset >= bytes.size() || offset + size > bytes.size())
    fail("out of bounds: {} bytes at offset {} of {} bytes of shared memory",
         size, static_cast<int64_t>(offset), bytes.size());
  if ((offset & (size - 1)) != 0)
    fail("misaligned: {} bytes at offset {} of shared memory", size, offset);

  Chunk &chunk = chunks[offset / chunkSize];
  while (chunk.size() * size < chunkSize) {
    chunk.resize(chunk.size() * 2);
    for (size_t i = chunk.size() - 1; i > 0; --i)
      chunk[i] = chunk[i / 2];
  }
  return std::span(chunk).subspan(offset % chunkSize * chunk.size() / chunkSize,
                                  size * chunk.size() / chunkSize);
}

std::byte *SharedMemory::read(uint64_t address, unsigned size, Access access,
                              const Clock &clock) {
  for (History &history : histories(address, size)) {
    if (history.write.event.time == 0)
      fail("read of unwritten shared memory at offset {}",
           address - sharedBase);
    checkAfterWrite(address, history.write, access, clock);
    if (access.lane && access.lane != history.write.lane &&
        clock.isKnownToOneLane(history.write.event))
      reportRace(address, history.write, "write");
    auto earlier = std::ranges::find_if(history.reads, [&](Access read) {
      return read.event.agent == access.event.agent;
    });
    if (earlier == history.reads.end())
      history.reads.push_back(access);
    else if (earlier->event.time < access.event.time)
      *earlier = access;
  }
  return &bytes[address - sharedBase];
}

std::byte *SharedMemory::write(uint64_t address, unsigned size, Access access,
                               const Clock &clock) {
  for (History &history : histories(address, size)) {
    checkAfterWrite(address, history.write, access, clock);
    for (Access read : history.reads)
      if (!clock.knows(read.event))
        reportRace(address, read, "read");
    history.write = access;
    history.reads.clear();
  }
  if (size == chunkSize)
    chunks[(address - sharedBase) / chunkSize].resize(1);
  return &bytes[address - sharedBase];
}
