//===- Wgmma.cpp - The asynchronous products of a warpgroup ---------------===//
//
// Each of the four warps computes its own 16 rows.
//
//===----------------------------------------------------------------------===//

#include "Instructions/Decoders.h"
#include "Instructions/Fragments.h"
#include "Machine/Block.h"
#include "PTX/Fault.h"

#include <charconv>
#include <cstring>

using namespace sim;

namespace {

constexpr unsigned chunkSize = SharedMemory::chunkSize;

Agent productsOf(const Warp &warp) {
  return {Agent::Wgmma, static_cast<uint8_t>(warp.index / warpsPerGroup)};
}

std::span<Warp> warpgroupOf(const Warp &warp) {
  size_t first = warp.index - warp.index % warpsPerGroup;
  if (first + warpsPerGroup > warp.block.warps.size())
    fail("the warpgroup has fewer than four warps");
  return std::span(warp.block.warps).subspan(first, warpsPerGroup);
}

/// An operand in shared memory, as its 64-bit descriptor lays it out.
class SharedMatrix {
public:
  SharedMatrix(uint64_t descriptor, bool mnMajor)
      : start(field(descriptor, 0)), leading(field(descriptor, 16)),
        stride(field(descriptor, 32)),
        span(std::array{16, 128, 64, 32}[descriptor >> 62]), mnMajor(mnMajor) {
    if (((descriptor >> 49) & 7) != 0)
      fail("a matrix descriptor's base offset is not simulated");
  }

  /// The tile at (8 mn, 8 k), with a row for each m or n.
  Tile readTile(Warp &warp, unsigned mn, unsigned k) const {
    Access access = warp.access({productsOf(warp), warp.products.issued()});
    uint32_t address = start + tileOffset(mn, k);
    Tile tile;
    for (unsigned word = 0; word < warpSize; word += wordsPerTileRow) {
      std::memcpy(&tile[word],
                  warp.block.shared.read(swizzle(address, span), chunkSize,
                                         access, warp.clock),
                  chunkSize);
      address += span;
    }
    return mnMajor ? transpose(tile) : tile;
  }

private:
  static uint32_t field(uint64_t descriptor, unsigned position) {
    return ((descriptor >> position) & 0x3fff) * chunkSize;
  }

  /// The canonical layouts of the PTX ISA.
  uint32_t tileOffset(unsigned mn, unsigned k) const {
    if (span == chunkSize)
      return mn * stride + k * leading;
    if (!mnMajor)
      return mn * stride + k * chunkSize;
    unsigned perSpan = span / chunkSize;
    return mn % perSpan * chunkSize + mn / perSpan * leading + k * stride;
  }

  uint32_t start, leading, stride, span;
  bool mnMajor;
};

struct Product {
  Type type, typeOfB;
  std::vector<Operand> accumulators;
  /// Empty if A is in shared memory.
  std::vector<Operand> fragmentsOfA;
  Operand descriptorOfA, descriptorOfB, accumulates;
  bool transposesA = false, transposesB = false;

  std::array<Tile, 4> readA(Warp &warp) const {
    std::array<Tile, 4> tiles;
    if (!fragmentsOfA.empty()) {
      for (unsigned i = 0; i < tiles.size(); ++i)
        tiles[i] = warp.read32(fragmentsOfA[i]);
      return tiles;
    }
    SharedMatrix a(warp.readUniform(descriptorOfA, u64), transposesA);
    for (unsigned i = 0; i < tiles.size(); ++i)
      tiles[i] =
          a.readTile(warp, warp.index % warpsPerGroup * 2 + i % 2, i / 2);
    return tiles;
  }

  void operator()(Warp &warp) const {
    checkWholeWarp(warp);
    warp.products.issue(accumulators, fragmentsOfA);
    MatrixA a = unpackA(readA(warp), type);
    SharedMatrix b(warp.readUniform(descriptorOfB, u64), transposesB);
    bool adds = warp.readUniform(accumulates, pred) != 0;
    std::array<Operand, 4> zeros;
    zeros.fill(Operand::immediate(0));
    for (size_t n = 0; n < accumulators.size() / 4; ++n) {
      auto d = std::span(accumulators).subspan(4 * n, 4);
      MatrixB columns =
          unpackB({b.readTile(warp, n, 0), b.readTile(warp, n, 1)}, typeOfB);
      multiplyAdd(warp, a, columns, type, adds ? d : zeros, d);
    }
  }
};

Action decodeProduct(Statement &s) {
  s.setKind(Instruction::Wgmma);
  s.require({"f32"});
  Product product;
  product.type = s.takeType();
  product.typeOfB = s.takeType();
  bool isFp8 = product.type.isFp8() && product.typeOfB.isFp8();
  s.check(isFp8 ? product.type.elements * product.typeOfB.elements == 1
                : product.typeOfB == product.type &&
                      (product.type == f16 || product.type == bf16));
  std::string_view shape = s.takePrefixed("m64n");
  unsigned n = 0;
  const char *rest = std::from_chars(shape.begin(), shape.end(), n).ptr;
  s.check(std::string_view(rest, shape.end()) == (isFp8 ? "k32" : "k16") &&
          n % 8 == 0 && n <= 256);

  product.accumulators = s.vector(n / 2);
  const std::vector<Operand> &a = s.argument().items;
  s.check(a.size() == 1 || a.size() == 4);
  if (a.size() == 1)
    product.descriptorOfA = a.front();
  else
    product.fragmentsOfA = a;
  product.descriptorOfB = s.scalar();
  product.accumulates = s.scalar();
  uint64_t signOfA = s.constant(), signOfB = s.constant();
  s.check(signOfA == 1 && signOfB == 1);
  // Only 16-bit operands can be transposed.
  if (isFp8)
    return product;
  product.transposesA = a.size() == 1 && s.constant() != 0;
  product.transposesB = s.constant() != 0;
  return product;
}

/// A product is over for all four warps or for none, so one thread may release
/// its operands on behalf of the warpgroup.
void waitForProducts(Warp &warp, uint32_t kept) {
  uint32_t awaited = warp.products.awaited(kept);
  for (const Warp &other : warpgroupOf(warp))
    if (other.products.issued() < awaited) {
      warp.stall();
      return;
    }
  warp.products.retire(awaited);
  warp.clock.learn({productsOf(warp), awaited});
}

} // namespace

Action sim::decodeWgmma(Statement &s) {
  if (s.name() != "wgmma")
    return {};
  s.needsExactlyHopper();
  s.require({"sync", "aligned"});
  s.setCollective();
  if (s.take("fence"))
    return [](Warp &warp) { warp.products.fence(); };
  if (s.take("commit_group"))
    return [](Warp &warp) { warp.products.commit(); };
  if (s.take("wait_group"))
    return [kept = s.constant()](Warp &warp) { waitForProducts(warp, kept); };
  s.require({"mma_async"});
  return decodeProduct(s);
}
