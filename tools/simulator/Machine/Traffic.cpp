//===- Traffic.cpp - Counts bank conflicts and uncoalesced accesses -------===//

#include "Machine/Traffic.h"

#include "PTX/Fault.h"

#include <algorithm>
#include <fstream>

using namespace sim;

constexpr unsigned bankWidth = 4, bankRow = 128, sectorSize = 32;

/// The distinct pieces of `size` bytes that `lanes` address.
static std::vector<uint64_t> pieces(const Request &request, LaneMask lanes,
                                    unsigned size) {
  std::vector<uint64_t> result;
  result.reserve(warpSize);
  forEachLane(lanes, [&](unsigned lane) {
    result.push_back(request.addresses[lane] / size);
  });
  std::ranges::sort(result);
  result.erase(std::unique(result.begin(), result.end()), result.end());
  return result;
}

/// Shared memory serves as many lanes at a time as can fill one row of banks.
/// Each further word that they want from one bank costs another pass.
static unsigned countBankConflicts(const Request &request) {
  unsigned size = std::max(request.size, bankWidth);
  unsigned together = bankRow / size, conflicts = 0;
  for (unsigned first = 0; first < warpSize; first += together) {
    LaneMask lanes = (allLanes >> (warpSize - together)) << first;
    Lanes<unsigned> perBank{};
    unsigned passes = 1;
    for (uint64_t piece : pieces(request, lanes & request.lanes, size))
      passes = std::max(passes, ++perBank[piece % together]);
    conflicts += passes - 1;
  }
  return conflicts;
}

static size_t countBytes(const Request &request) {
  return pieces(request, request.lanes, request.size).size() * request.size;
}

/// The sectors touched beyond the fewest that could hold the same bytes.
static unsigned countExcessSectors(const Request &request) {
  return pieces(request, request.lanes, sectorSize).size() -
         (countBytes(request) + sectorSize - 1) / sectorSize;
}

void Traffic::record(const Instruction &instruction, const Request &request) {
  if (request.space != Space::Shared && request.space != Space::Global)
    return;
  Counts &entry = counts[{&instruction, request.space}];
  entry.requests += 1;
  entry.bytes += countBytes(request);
  entry.excess += request.space == Space::Shared ? countBankConflicts(request)
                                                 : countExcessSectors(request);
}

void Traffic::append(const std::string &path, const Kernel &kernel) const {
  std::ofstream file(path, std::ios::app);
  if (file.tellp() == 0)
    file << "kernel\tline\topcode\tspace\trequests\texcess\tbytes\n";
  for (const auto &[key, entry] : counts) {
    auto [instruction, space] = key;
    file << fmt::format("{}\t{}\t{}\t{}\t{}\t{}\t{}\n", kernel.name,
                        instruction->line, instruction->opcode,
                        space == Space::Shared ? "shared" : "global",
                        entry.requests, entry.excess, entry.bytes);
  }
  if (!file.flush())
    fail("cannot write the report '{}'", path);
}
