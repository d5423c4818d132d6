//===- TensorCopy.cpp - TMA loads and stores ------------------------------===//

#include "Instructions/Decoders.h"
#include "Machine/Addressing.h"
#include "Machine/Block.h"
#include "Machine/TensorMap.h"
#include "PTX/Fault.h"

#include <cstring>

using namespace sim;

constexpr unsigned chunkSize = SharedMemory::chunkSize, tileAlignment = 128;

namespace {

/// `[map, {x, y, ...}]`.
struct TensorOperand {
  Address map;
  std::vector<Operand> coordinates;
};

using Coordinates = std::array<int64_t, TensorMap::maxRank>;

/// One chunk of a box. Only its first `inside` bytes lie within the tensor.
struct Piece {
  std::byte *shared, *global;
  unsigned inside;
};

} // namespace

static TensorOperand takeTensor(Statement &s) {
  const Argument &argument = s.argument();
  s.check(argument.isAddress && argument.items.size() > 1);
  TensorOperand tensor{{Space::Generic, argument.items[0], argument.offset},
                       {argument.items.begin() + 1, argument.items.end()}};
  s.require({fmt::format("{}d", tensor.coordinates.size())});
  return tensor;
}

static TensorMap readMap(Warp &warp, const TensorOperand &tensor,
                         unsigned lane) {
  Request request = resolve(warp, tensor.map, TensorMap::alignment);
  if (request.space != Space::Param && request.space != Space::Global)
    fail("a tensor map must be a __grid_constant__ parameter or global");
  const std::byte *bytes = locate(warp, request, lane, Direction::Read);
  request.addresses[lane] += TensorMap::alignment;
  locate(warp, request, lane, Direction::Read);

  TensorMap map;
  std::memcpy(&map, bytes, sizeof(map));
  if (map.signature != TensorMap::validSignature)
    fail("this tensor map was not made by cuTensorMapEncodeTiled");
  if (map.rank != tensor.coordinates.size())
    fail("{} coordinates for a tensor map of rank {}",
         tensor.coordinates.size(), map.rank);
  return map;
}

/// The part of the chunk that starts at element `at` which is in the tensor.
static Piece findInTensor(GlobalMemory &memory, const TensorMap &map,
                          const Coordinates &at) {
  uint64_t address = map.address;
  for (unsigned dim = 0; dim < map.rank; ++dim) {
    if (static_cast<uint64_t>(at[dim]) >= map.sizes[dim])
      return {};
    address += at[dim] * map.strides[dim];
  }
  unsigned inside =
      std::min<uint64_t>((map.sizes[0] - at[0]) * map.strides[0], chunkSize);
  return {nullptr, memory.find(address, inside), inside};
}

/// Splits the box that one lane copies, and claims its tile of shared memory.
static std::vector<Piece> splitBox(Warp &warp, unsigned lane,
                                   const TensorOperand &tensor,
                                   const Address &tile, Event event) {
  bool isLoad = event.agent.kind == Agent::TensorLoad;
  TensorMap map = readMap(warp, tensor, lane);
  Coordinates origin{};
  for (unsigned dim = 0; dim < map.rank; ++dim)
    origin[dim] =
        static_cast<int32_t>(warp.read32(tensor.coordinates[dim])[lane]);
  if (origin[0] * map.strides[0] % chunkSize != 0)
    fail("misaligned: a box starts at element {} of a row", origin[0]);
  if (!isLoad && std::ranges::min(origin) < 0)
    fail("a TMA store cannot start at a negative coordinate");
  uint32_t address = resolve(warp, tile, chunkSize).addresses[lane];
  checkAlignment(address, tileAlignment);

  std::vector<Piece> pieces;
  auto claim = isLoad ? &SharedMemory::write : &SharedMemory::read;
  Coordinates at = origin;
  for (unsigned dim = 0; dim < map.rank; address += chunkSize) {
    Piece piece = findInTensor(warp.block.launch.memory, map, at);
    piece.shared =
        (warp.block.shared.*claim)(swizzle(address, map.swizzleSpan), chunkSize,
                                   warp.access(event), warp.clock);
    pieces.push_back(piece);
    // Count like an odometer; the box ends when the last dimension overflows.
    at[0] += static_cast<int64_t>(chunkSize / map.strides[0]) - 1;
    for (dim = 0; dim < map.rank && ++at[dim] == origin[dim] + map.box[dim];
         ++dim)
      at[dim] = origin[dim];
  }
  return pieces;
}

static Action decodeLoad(Statement &s) {
  Address tile = s.address(Space::Shared);
  TensorOperand tensor = takeTensor(s);
  Address barrier = s.address(Space::Shared);
  return [=](Warp &warp) {
    Request barriers = resolve(warp, barrier, sizeof(uint64_t));
    forEachLane(warp.active, [&](unsigned lane) {
      MBarrier &done = warp.block.findMBarrier(warp, barriers.addresses[lane]);
      auto pieces = splitBox(warp, lane, tensor, tile, done.nextLoad());
      uint32_t bytes = pieces.size() * chunkSize;
      done.addLoad(bytes, [pieces = std::move(pieces)] {
        for (Piece piece : pieces) {
          std::memset(piece.shared, 0, chunkSize);
          std::copy_n(piece.global, piece.inside, piece.shared);
        }
      });
    });
  };
}

static Action decodeStore(Statement &s) {
  s.require({"bulk_group"});
  TensorOperand tensor = takeTensor(s);
  Address tile = s.address(Space::Shared);
  return [=](Warp &warp) {
    AsyncQueue &stores = warp.tensorStores;
    forEachLane(warp.active, [&](unsigned lane) {
      auto pieces = splitBox(warp, lane, tensor, tile, stores.nextEvent());
      stores.push(1U << lane, [pieces = std::move(pieces)](unsigned) {
        for (Piece piece : pieces)
          std::copy_n(piece.shared, piece.inside, piece.global);
      });
    });
  };
}

Action sim::decodeTensorCopy(Statement &s) {
  s.check(s.takeSpace() == Space::Shared && s.takeSpace() == Space::Global);
  s.ignore({"tile"});
  Action action =
      s.take("mbarrier::complete_tx::bytes") ? decodeLoad(s) : decodeStore(s);
  if (s.take("L2::cache_hint"))
    s.scalar();
  return action;
}
