#include "lib/Backend/CPU/Product/Codes/CodedWeights.h"

#include "lib/Backend/CPU/Product/Factors.h"
#include "lib/Emit/Intrinsic.h"

using namespace mlir;

namespace attn::cpu {
namespace {

constexpr int64_t slabColumns = CodeLayout::slabColumns;
/// So many independent sums hide the latency of a multiply-add.
constexpr int64_t leastChains = 4;

/// LLVM would reorder the additions of integers, and then spill their terms.
Expr addInOrder(Expr sum, Expr term) {
  Expr words = bitcast(sum + term, sum.builder().getF32Type());
  return bitcast(callIntrinsic("llvm.arithmetic.fence", words.type(), words),
                 getElementTypeOrSelf(sum.type()));
}

/// One register's worth of neighbouring columns.
class Columns {
public:
  Columns(const CodeLayout &layout, const Strided &slabs, int64_t lanes,
          Expr first)
      : b(first.builder()), layout(layout), words({b, slabs.flat()}),
        lanes(lanes) {
    // Copies of the last slab fill the last tile.
    start = slabs.offsetOf(min(first / slabColumns, slabs.rows() - 1)) +
            first % slabColumns;
  }

  /// The i32s that hold the codes from `depth` on.
  Expr loadCodes(Expr depth, int64_t word) const {
    return load(depth / layout.codes.perWord() + (layout.codes.first + word));
  }
  /// An i32.
  Expr loadZero(Expr block) const;
  Expr loadTotal() const {
    return load(start.like(double(layout.totals.first)));
  }
  /// `values` times the block's scales.
  Expr scale(Expr values, Expr block) const;
  /// Asks for as large a share of a later slab as the chunk at `depth` is of
  /// this one.
  void prefetch(Expr depth, Term slabsAhead) const;

private:
  Expr load(Expr word) const {
    return bitcast(words.load({start + word * slabColumns}, lanes),
                   b.getI32Type());
  }
  /// It has other bits above it.
  Expr loadField(const Plane &plane, Expr block) const {
    Expr word = load(block / plane.perWord() + plane.first);
    return word >> (block % plane.perWord() * plane.bits).toI32();
  }

  Builder &b;
  const CodeLayout &layout;
  Buffer words;
  int64_t lanes;
  Expr start;
};

Expr Columns::loadZero(Expr block) const {
  if (layout.format.zero)
    return broadcast(i32Constant(b, *layout.format.zero), lanes);
  return loadField(layout.zeros, block) & ((1 << layout.zeros.bits) - 1);
}

Expr Columns::scale(Expr values, Expr block) const {
  FloatType type = layout.format.scale;
  if (!type)
    return values;
  Expr bits =
      loadField(layout.scales, block).to(b.getIntegerType(type.getWidth()));
  return values * bitcast(bits, type).toF32();
}

void Columns::prefetch(Expr depth, Term slabsAhead) const {
  int64_t chunk = layout.getChunk();
  int64_t lines =
      llvm::divideCeilSigned(layout.codes.end() * chunk, layout.codes.count);
  Expr first = start + slabsAhead * start.like(double(layout.countSlabWords()));
  first = first + depth / chunk * (lines * slabColumns);
  for (int64_t line : llvm::seq(lines))
    words.prefetch({first + line * slabColumns});
}

/// Turns words of codes into `code − zero` as f32, exactly and with no
/// conversion: a code that lies from bit p on, under the exponent of 2^(23−p),
/// is that power plus the code.
class Centerer {
public:
  Centerer(int64_t bits, Expr zero) : bits(bits) {
    for (int64_t place = 0; place < 16; place += bits)
      origins.push_back(zero.toF32() + powerFor(place));
  }

  Expr operator()(Expr word, int64_t code) const {
    int64_t place = code * bits % 16;
    if (code * bits >= 16)
      word = word >> 16;
    word = word & (((1 << bits) - 1) << place);
    word = word | std::bit_cast<int32_t>(powerFor(place));
    return bitcast(word, word.builder().getF32Type()) - origins[place / bits];
  }

private:
  static float powerFor(int64_t place) { return float(1 << (23 - place)); }

  int64_t bits;
  Exprs origins;
};

class CodedWeights : public Decoder {
public:
  CodedWeights(const Strided &slabs, const Simd &simd, const RunOfColumns &run)
      : b(run.output.builder()), slabs(slabs), simd(simd), run(run),
        layout(*run.panel.codes), format(layout.format), lanes(simd.lanes),
        chunk(layout.getChunk()), perWord(layout.codes.perWord()) {}

  void multiply(Expr rows, Expr columns, const Buffer &sums) const override;
  void decode(Expr columns, Expr begin, Expr end, Store store) const override;

private:
  using Tile = std::vector<Columns>;

  Tile locate(Expr offset, int64_t width) const;
  void forEachChunk(const Tile &tile, Expr block, Exprs &carried,
                    function_ref<void(Expr depth)> body) const;
  Exprs multiplyFloats(const Tile &tile, Expr row) const;
  Exprs multiplyBytes(const Tile &tile, Expr row, int64_t height) const;
  void addByteDots(const Tile &tile, Expr row, int64_t height, Expr depth,
                   Exprs &dots) const;

  Builder &b;
  Strided slabs;
  const Simd &simd;
  RunOfColumns run;
  const CodeLayout &layout;
  const Codes &format;
  int64_t lanes, chunk, perWord;
};

CodedWeights::Tile CodedWeights::locate(Expr offset, int64_t width) const {
  Tile tile;
  for (int64_t i = 0; i < width; i += lanes)
    tile.emplace_back(layout, slabs, lanes, run.firstColumn + offset + i);
  return tile;
}

void CodedWeights::forEachChunk(const Tile &tile, Expr block, Exprs &carried,
                                function_ref<void(Expr)> body) const {
  int64_t ofSlab = slabColumns / lanes;
  forLoop(b, 0, format.block, chunk, carried, [&](Expr within) {
    Expr depth = block * format.block + within;
    for (size_t i = 0; i < tile.size(); i += ofSlab)
      tile[i].prefetch(depth, std::ssize(tile) / ofSlab);
    body(depth);
  });
}

/// One row. The scales multiply the sums of blocks.
Exprs CodedWeights::multiplyFloats(const Tile &tile, Expr row) const {
  int64_t vectors = std::ssize(tile);
  int64_t chains = std::max<int64_t>(leastChains / vectors, 1);
  Expr start = run.input.startOf(row), zeros = floatVector(b, lanes, 0);
  Exprs sums(vectors, zeros);
  forLoop(b, 0, format.blocks, 1, sums, [&](Expr block) {
    SmallVector<Centerer, 4> centre;
    for (const Columns &columns : tile)
      centre.emplace_back(format.bits, columns.loadZero(block));
    Exprs dots(vectors * chains, zeros);
    forEachChunk(tile, block, dots, [&](Expr depth) {
      for (int64_t i : llvm::seq(chunk)) {
        Expr x = run.input.words.load({start + depth + i});
        for (auto [v, columns] : llvm::enumerate(tile)) {
          Expr word = columns.loadCodes(depth, i / perWord);
          Expr &dot = dots[i % chains * vectors + v];
          dot = fma(x, centre[v](word, i % perWord), dot);
        }
      }
    });
    for (auto [v, columns] : llvm::enumerate(tile)) {
      for (int64_t chain : llvm::seq<int64_t>(1, chains))
        dots[v] = dots[v] + dots[chain * vectors + v];
      sums[v] = sums[v] + columns.scale(dots[v], block);
    }
  });
  return sums;
}

/// Adds a chunk to `dots`, which is [chain][row][vector].
void CodedWeights::addByteDots(const Tile &tile, Expr row, int64_t height,
                               Expr depth, Exprs &dots) const {
  const ByteInput &input = *run.input.bytes;
  Type element = b.getIntegerType(32 / input.perWord);
  int64_t vectors = std::ssize(tile), fields = perWord / input.perWord;
  uint32_t ones = input.perWord == 4 ? 0x01010101 : 0x00010001;
  auto add = [&](Exprs &sums, function_ref<Expr(Expr, Expr, Expr)> step) {
    for (int64_t i : llvm::seq(chunk / input.perWord)) {
      auto codes = llvm::map_to_vector(tile, [&](const Columns &columns) {
        Expr word = columns.loadCodes(depth, i / fields);
        word = word >> (i % fields * format.bits);
        return bitcast(word & int32_t((ones << format.bits) - ones), element);
      });
      for (int64_t r : llvm::seq(height)) {
        Expr x = input.loadWord(row + r, depth / input.perWord + i);
        x = bitcast(broadcast(x, lanes), element);
        for (int64_t v : llvm::seq(vectors)) {
          Expr &sum = sums[((i * height + r) * vectors + v) % sums.size()];
          sum = step(codes[v], x, sum);
        }
      }
    }
  };
  Type ints = dots.front().type();
  if (simd.hasByteDots)
    return add(dots, [&](Expr codes, Expr x, Expr sum) {
      return callIntrinsic("llvm.x86.avx512.vpdpbusd." + Twine(lanes * 32),
                           ints, {sum, codes, x});
    });

  bool isWide = lanes == 16;
  auto addShorts = [&](Expr codes, Expr x, Expr sum) {
    return addInOrder(sum, callIntrinsic(isWide ? "llvm.x86.avx512.pmaddw.d.512"
                                                : "llvm.x86.avx2.pmadd.wd",
                                         ints, {codes, x}));
  };
  if (input.perWord == 2)
    return add(dots, addShorts);
  // With codes of up to 4 bits, a chunk's sums fit 16 bits.
  auto shorts = VectorType::get(2 * lanes, b.getI16Type());
  Exprs pairs(dots.size(), constant(b, shorts, 0));
  add(pairs, [&](Expr codes, Expr x, Expr sum) {
    return addInOrder(sum,
                      callIntrinsic(isWide ? "llvm.x86.avx512.pmaddubs.w.512"
                                           : "llvm.x86.avx2.pmadd.ub.sw",
                                    shorts, {codes, x}));
  });
  for (auto [dot, pair] : llvm::zip(dots, pairs))
    dot = addShorts(pair, pair.like(1), dot);
}

/// The sums of a block are exact integers.
Exprs CodedWeights::multiplyBytes(const Tile &tile, Expr row,
                                  int64_t height) const {
  const ByteInput &input = *run.input.bytes;
  int64_t vectors = std::ssize(tile), count = height * vectors;
  int64_t chains =
      simd.hasByteDots ? std::max<int64_t>(leastChains / count, 1) : 1;
  Exprs sums(count, floatVector(b, lanes, 0));
  forLoop(b, 0, format.blocks, 1, sums, [&](Expr block) {
    Exprs dots(count * chains, broadcast(i32Constant(b, 0), lanes));
    for (int64_t i : llvm::seq(count)) {
      const Columns &columns = tile[i % vectors];
      Expr own = row + i / vectors;
      dots[i] = broadcast(input.loadCorrection(own, block), lanes);
      if (!format.zero)
        dots[i] = dots[i] * columns.loadZero(block);
      if (input.isExact())
        dots[i] = dots[i] + input.loadFactor(own, block) * columns.loadTotal();
    }
    forEachChunk(tile, block, dots, [&](Expr depth) {
      addByteDots(tile, row, height, depth, dots);
    });
    for (int64_t i : llvm::seq(count)) {
      for (int64_t chain : llvm::seq<int64_t>(1, chains))
        dots[i] = dots[i] + dots[chain * count + i];
      Expr factor = input.isExact()
                        ? f32Constant(b, 1)
                        : input.loadFactor(row + i / vectors, block);
      factor = tile[i % vectors].scale(broadcast(factor, lanes), block);
      sums[i] = fma(dots[i].toF32(), factor, sums[i]);
    }
  });
  return sums;
}

void CodedWeights::multiply(Expr rows, Expr columns, const Buffer &sums) const {
  bool hasBytes = run.panel.multipliesBytes;
  auto multiplyRows = [&](Expr begin, Expr end, int64_t height, int64_t width) {
    forLoop(b, 0, columns, width, {}, [&](Expr offset) {
      Tile tile = locate(offset, width);
      forLoop(b, begin, end, height, {}, [&](Expr row) {
        Exprs found = hasBytes ? multiplyBytes(tile, row, height)
                               : multiplyFloats(tile, row);
        for (auto [i, sum] : llvm::enumerate(found))
          sums.store(sum,
                     {row + i / tile.size(), offset + i % tile.size() * lanes});
      });
    });
  };
  Expr whole = rows.like(0);
  if (hasBytes) {
    int64_t height = simd.registers > 16 ? 6 : 4;
    whole = rows / height * height;
    multiplyRows(rows.like(0), whole, height, 2 * lanes);
  }
  multiplyRows(whole, rows, 1, slabColumns);
}

void CodedWeights::decode(Expr columns, Expr begin, Expr end,
                          Store store) const {
  forLoop(b, 0, columns, lanes, {}, [&](Expr offset) {
    Columns own(layout, slabs, lanes, run.firstColumn + offset);
    forLoop(b, begin, end, chunk, {}, [&](Expr depth) {
      own.prefetch(depth, columns / slabColumns);
      Expr block = depth / format.block;
      Centerer centre(format.bits, own.loadZero(block));
      Expr scale = own.scale(floatVector(b, lanes, 1), block);
      for (int64_t i : llvm::seq(chunk / perWord)) {
        Expr word = own.loadCodes(depth, i);
        for (int64_t code : llvm::seq(perWord))
          store(centre(word, code) * scale, offset,
                depth + (i * perWord + code));
      }
    });
  });
}

} // namespace

std::unique_ptr<Decoder> decodeCodes(const Strided &slabs, const Simd &simd,
                                     const RunOfColumns &run) {
  return std::make_unique<CodedWeights>(slabs, simd, run);
}

} // namespace attn::cpu
