#include "lib/Backend/NVGPU/Attention/WgmmaFp8.h"

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Attention/StagingPlan.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Wgmma.h"
#include "lib/Emit/Intrinsic.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {

static constexpr int storedStages = 2;
/// The keys of one product.
static constexpr int stepKeys = 32;

Fp8Tiles::Fp8Tiles(PartialOp op, const Chip &chip)
    : op(op), shape(op), bytes(ScaledBytes::matchAll(op)),
      storedOffset(queries().size() +
                   shape.stages * (keys().size() + values().size())),
      sharedBytes(StagingPlan(op, chip).sharedBytes) {
  // All this takes the place of the 16-bit tiles, as far as it fits there.
  int stored = storedStages * storedValues().size();
  int all = stored + 2 * shape.stages * warpgroupSize * 4;
  if (storedOffset + all > shape.barriersOffset()) {
    storedOffset = llvm::alignTo(sharedBytes, SwizzledLayout::period *
                                                  SwizzledLayout::panelBytes);
    sharedBytes = storedOffset + all;
  }
  scalesOffset = storedOffset + stored;
}

const char *Fp8Tiles::whyNot(PartialOp op, const Chip &chip) {
  Fp8Tiles tiles(op, chip);
  if (tiles.bytes.empty())
    return "Q, K and V are not all fp8 numbers times scales, in rows of a "
           "multiple of 16";
  if (tiles.varies(kQuery, kColumns) || tiles.varies(kKey, kColumns))
    return "the scale of Q or K differs between channels";
  if (tiles.varies(kValue, kRows) && tiles.varies(kValue, kColumns))
    return "the scale of V differs between both keys and channels";
  if (!llvm::is_contained({64, 96, 128}, tiles.shape.keyTile))
    return "key_tile is not 64, 96 or 128";
  if (std::cmp_greater(tiles.sharedBytes, chip.sharedBytes))
    return "shared memory has no room to transpose V";
  return nullptr;
}

std::optional<Fp8Tiles> Fp8Tiles::find(PartialOp op, const Chip &chip) {
  if (!TileShape(op).wgmma.getFp8() || whyNot(op, chip))
    return std::nullopt;
  return Fp8Tiles(op, chip);
}

void Fp8Tiles::place(Rings &rings) const {
  rings.keys.memory = queries().size();
  rings.keys.stageBytes = keys().size();
  rings.values.memory = rings.keys.memory + shape.stages * keys().size();
  rings.values.stageBytes = values().size();
  rings.storedValues = {storedOffset, rings.producerBarrier + MBarrier::bytes,
                        storedValues().size(), storedStages};
}

Expr Fp8Tiles::scalesOf(unsigned operand, Expr tile) const {
  return (tile % shape.stages * 2 + (operand == kValue)) * (warpgroupSize * 4) +
         scalesOffset;
}

bool Fp8Tiles::varies(unsigned operand, int64_t axis) const {
  return bytes[operand].findPeriod(shapeOf(op->getOperand(operand)).size() +
                                   axis) != 0;
}

Expr Fp8Tiles::scaleAt(const Operands &operands, unsigned operand, Expr key,
                       Expr column) const {
  Exprs point = operands.batchIn(
      operand == kKey ? operands.key : operands.value, operands.origin);
  point.append({key, column});
  return bytes[operand].scaleAt(point);
}

//===----------------------------------------------------------------------===//
// The producers
//===----------------------------------------------------------------------===//

/// Transposes a warp's 32 keys. Those from `count` on may hold NaN, and become
/// 0.
///
/// Of 16 keys, a lane has the weights of 2t, 2t + 1, 2t + 8 and 2t + 9, where t
/// is lane % 4. wgmma takes them for 4t to 4t + 3, so that is where their V
/// goes. A transposing ldmatrix gives a lane just those keys, for two columns.
static void transposeValues(const Fp8Tiles &tiles, Expr from, Expr to,
                            Expr count, Expr warp) {
  Builder &b = warp.builder();
  Expr lane = unhoistable(threadIndex(b)) % warpSize, word = lane % 4;
  Expr left = count - warp * stepKeys;
  left = left - word * 2;
  Exprs masks(2, lane.like(0));
  for (auto [half, mask] : llvm::enumerate(masks))
    for (int byte = 0; byte < 4; ++byte)
      mask =
          mask | select(left > 16 * half + FragmentLayout::columnOffset(byte),
                        lane.like(0xff) << 8 * byte, 0);

  for (int chunk = 0; chunk * chunkBytes < tiles.shape.valueWidth; ++chunk) {
    Expr source = tiles.storedValues().offsetOf<Expr>(
        {warp * stepKeys + lane, lane.like(0)}, {0, chunk});
    Exprs pairs =
        loadMatrices(sharedPointer(from + source), /*transposed=*/true);
    for (int turn : {0, 1}) {
      // Half of the lanes take their odd column first, to use other banks.
      Expr isOdd = lane / 16 ^ turn, column = lane / 4 * 2 + isOdd;
      for (int half : {0, 1}) {
        Expr keys = callIntrinsic(
            "llvm.nvvm.prmt", lane.type(),
            {pairs[2 * half], pairs[2 * half + 1], isOdd * 0x1111 + 0x6420});
        Expr target = tiles.values().offsetOf<Expr>({column, warp * 2 + half},
                                                    {chunkBytes * chunk, 0});
        target = to + target;
        store(sharedPointer(target + word * 4), keys & masks[half]);
      }
    }
  }
}

void produceFp8Tiles(const Fp8Tiles &tiles, const TensorMaps &maps,
                     Rings &rings, Expr warp) {
  Builder &b = warp.builder();
  Operands operands(b, tiles.op);
  TileSource keys = {maps.key, operands.batchIn(operands.key, operands.origin),
                     tiles.keys()};
  TileSource values = {maps.value,
                       operands.batchIn(operands.value, operands.origin),
                       tiles.storedValues()};
  Expr steps = Expr(b, tiles.op.getSteps()).toI32(), isFirst = equal(warp, 0);
  auto requestValues = [&](Expr step) {
    ifThen(isFirst & (step < steps), {}, [&] {
      values.produce(inlineKeys(tiles.op, step).begin, rings.storedValues,
                     rings.firstKeyTile + step);
    });
  };

  ifThen(steps > 0, rings, [&] {
    requestValues(steps.like(0));
    forLoop(b, 0, steps, 1, {}, [&](Expr step) {
      KeyTile range = inlineKeys(tiles.op, step);
      Expr tile = rings.firstKeyTile + step, thread = threadIndex(b);
      // A thread fetches the scales of one key while the stages may be in use.
      std::array<std::optional<Expr>, 3> scales;
      for (unsigned operand : {kKey, kValue})
        if (tiles.varies(operand, kRows))
          scales[operand] = tiles.scaleAt(
              operands, operand, min(range.begin + thread, range.end - 1),
              thread.like(0));
      auto acquire = [&](unsigned operand, const Ring &ring) {
        ring.waitUntilFree(tile);
        if (scales[operand])
          store(sharedPointer(tiles.scalesOf(operand, tile) + thread * 4),
                *scales[operand]);
      };

      acquire(kKey, rings.keys);
      syncWarp(b);
      ifThen(
          isFirst, {},
          [&] {
            keys.copy(range.begin, rings.keys.offsetOf(tile),
                      rings.keys.full(tile));
          },
          [&] { rings.keys.full(tile).arriveIf(electOne(b)); });
      ifThen(equal(step | warp, 0), {},
             [&] { produceQueries(operands, maps, tiles.queries(), rings); });
      requestValues(step + 1);

      acquire(kValue, rings.values);
      rings.storedValues.waitUntilFull(tile);
      ifThen(warp < tiles.shape.keyTile / stepKeys, {}, [&] {
        transposeValues(tiles, rings.storedValues.offsetOf(tile),
                        rings.values.offsetOf(tile), range.end - range.begin,
                        warp);
      });
      rings.values.handOver(tile);
      rings.storedValues.empty(tile).arriveIf(electOne(b));
    });
    rings.endTask(steps);
  });
}

//===----------------------------------------------------------------------===//
// The consumers
//===----------------------------------------------------------------------===//

namespace {

/// A tile's weights are relative to its own highest score, which gets 256. One
/// instruction applies that and the scale of Q to a score.
class TileSoftmax final : public Softmax {
public:
  /// The scales are positive. Each step assigns to `units`.
  TileSoftmax(double toLog2, Rows scales, Rows &units)
      : Softmax(toLog2), scales(std::move(scales)), units(units) {}

  Rows step(ScoreTile &tile, RowState &state) const override {
    constexpr double topExponent = 8;
    auto &scores = static_cast<Fragment &>(tile);
    Expr zero = scales.front().like(0),
         isFar = constant(zero.builder(), zero.builder().getI1Type(), 0);
    Rows tops = scores.maxOfRows(Rows(scales.size(), zero.like(-INFINITY))),
         factors, slopes, biases;
    units.clear();
    for (auto [top, scale, level] :
         llvm::zip_equal(tops, scales, state.level)) {
      Expr own = top * scale, highest = max(level, own),
           shift = shiftFor(highest);
      factors.push_back(weigh(level, shift));
      units.push_back(exp2(fma(own - shift, toLog2, -topExponent)));
      level = highest;
      top = shiftFor(top);
      slopes.push_back(scale * toLog2);
      isFar = isFar | (magnitude(top * slopes.back()) > 1024);
    }
    // The bias is rounded. Where that would show, the top is subtracted first.
    ifThen(anyLane(isFar), {scores, tops}, [&] {
      scores.map([&](Expr score, int row, int) { return score - tops[row]; });
      llvm::fill(tops, zero);
    });
    for (auto [top, slope] : llvm::zip_equal(tops, slopes))
      biases.push_back(fma(-top, slope, topExponent));
    Rows sums = scores.weighAndSum(
        Rows(scales.size(), zero.like(-0.0)), [&](Expr score, size_t row) {
          return exp2(fma(score, slopes[row], biases[row]));
        });
    for (auto [row, total] : llvm::enumerate(state.total))
      total = fma(sums[row], units[row], total * factors[row]);
    return factors;
  }

private:
  Rows scales;
  Rows &units;
};

} // namespace

Fp8Rows::Fp8Rows(Fp8Tiles fp8, const Operands &operands, Expr firstRow,
                 Expr lane)
    : tiles(std::move(fp8)), b(lane.builder()), operands(operands), lane(lane) {
  Expr zero = lane.like(0);
  Expr ofKeys = tiles.varies(kKey, kRows)
                    ? f32Constant(b, 1)
                    : tiles.scaleAt(operands, kKey, zero, zero);
  for (Expr row : rowsOfThread(firstRow, 16, lane)) {
    Exprs at = operands.coordinatesOf(min(row, operands.rows - 1));
    Exprs point = operands.batchIn(operands.query, at);
    point.append({at.back(), zero});
    queryScales.push_back(tiles.bytes[kQuery].scaleAt(point) * ofKeys);
  }
}

std::unique_ptr<const Normalizer> Fp8Rows::createSoftmax() {
  PartialOp op = tiles.op;
  if (op.getUnnormalized() || !op.getScore().empty() || !op.getWeight().empty())
    return nullptr;
  Expr arePositive = constant(b, b.getI1Type(), 1);
  for (Expr scale : queryScales) {
    arePositive = arePositive & (scale > 0x1p-64);
    arePositive = arePositive & (scale < 0x1p64);
  }
  softmaxScales = !anyLane(!arePositive);
  Rows scales = llvm::map_to_vector<4>(queryScales, [&](Expr scale) {
    return select(*softmaxScales, scale, 1);
  });
  return std::make_unique<TileSoftmax>(op.getScale().convertToDouble() *
                                           std::numbers::log2e,
                                       scales, softmaxUnits);
}

void Fp8Rows::scaleByKeys(Fragment &matrix, unsigned operand, Expr tile) const {
  if (!tiles.varies(operand, kRows))
    return;
  Expr start = tiles.scalesOf(operand, tile);
  start = sharedPointer(start + FragmentLayout::originOf(lane).column * 4);
  Exprs scales;
  for (int column = 0; column < matrix.layout.columns; column += 2)
    scales.append(load(advance(start, 4 * FragmentLayout::columnOffset(column)),
                       b.getF32Type(), 2));
  matrix.map(
      [&](Expr element, int, int column) { return element * scales[column]; });
  // One lane releases the stage for all.
  syncWarp(b);
}

void Fp8Rows::scaleScores(Fragment &scores, Expr tile) const {
  scaleByKeys(scores, kKey, tile);
  ifThen(softmaxScales ? !*softmaxScales : constant(b, b.getI1Type(), 1),
         scores, [&] { scores.scaleRows(queryScales); });
}

/// The weights as A operands in e4m3: four registers for each step of keys.
static Exprs packBytes(Fragment &weights) {
  Builder &b = weights.at(0, 0).builder();
  Exprs words;
  for (int column = 0; column < weights.layout.columns; column += 4)
    for (int row : {0, 1}) {
      auto packTwo = [&](int first) {
        Expr pair =
            callIntrinsic("llvm.nvvm.ff.to.e4m3x2.rn", b.getI16Type(),
                          {weights.at(row, first + 1), weights.at(row, first)});
        return pair.toI32() & 0xffff;
      };
      Expr low = packTwo(column);
      words.push_back(low | packTwo(column + 2) << 16);
    }
  return words;
}

/// Brings the largest of each row to the top of e4m3, and multiplies the row's
/// unit by what it has divided by.
static void fillRange(Fragment &weights, Rows &units) {
  constexpr double highest = 448;
  Fragment sizes = weights;
  sizes.map([](Expr weight, int, int) { return magnitude(weight); });
  Rows inverses =
      sizes.maxOfRows(Rows(units.size(), units.front().like(0x1p-110)));
  for (auto [inverse, unit] : llvm::zip_equal(inverses, units)) {
    Expr divisor = inverse * (1 / highest);
    unit = unit * divisor;
    inverse = callIntrinsic("llvm.nvvm.rcp.approx.ftz.f", unit.type(), divisor);
  }
  weights.scaleRows(inverses);
}

/// Tensor cores keep few bits of a sum of fp8 products, so each tile starts
/// from zero and is added outside them. That also lets each row of each tile
/// use the whole range of e4m3.
void Fp8Rows::addOutput(Fragment &output, const Rows &factors,
                        Fragment &weights, Expr tile, Expr offset) const {
  Rows units =
      softmaxScales ? softmaxUnits : Rows(factors.size(), f32Constant(b, 1));
  scaleByKeys(weights, kValue, tile);
  if (!softmaxScales || tiles.varies(kValue, kRows))
    fillRange(weights, units);
  Exprs words = packBytes(weights);
  output.rescaleRows(factors);

  // A wide output leaves registers for only a part of a second one.
  int width = tiles.values().rows, most = width > 192   ? 32
                                          : width > 128 ? 64
                                                        : width;
  for (int first = 0; first < width; first += most) {
    Fragment part(b, 16, std::min(most, width - first));
    Descriptor values(offset + first * SwizzledLayout::panelBytes,
                      tiles.values());
    NVVM::WgmmaFenceAlignedOp::create(b);
    for (int k = 0; k < tiles.shape.keyTile / stepKeys; ++k)
      addProduct(part, b.getType<Float8E4M3FNType>(),
                 unwrap(ArrayRef(words).slice(4 * k, 4)), values.atColumns(k),
                 /*rhsRowsAreK=*/false, /*fromZero=*/k == 0,
                 tiles.bytes[kValue].getType());
    NVVM::WgmmaGroupSyncAlignedOp::create(b);
    waitForProducts(part, b, /*pending=*/0);
    part.map([&](Expr term, int row, int column) {
      Expr &sum = output.at(row, first / 4 + column);
      return sum = fma(term, units[row], sum);
    });
  }
}

void Fp8Rows::finish(Fragment &output) const {
  if (tiles.varies(kValue, kRows))
    return;
  Expr origin = FragmentLayout::originOf(unhoistable(lane)).column,
       zero = lane.like(0);
  Exprs scales;
  for (int i = 0;
       i < (tiles.varies(kValue, kColumns) ? output.layout.columns : 1); ++i)
    scales.push_back(tiles.scaleAt(operands, kValue, zero,
                                   min(origin + FragmentLayout::columnOffset(i),
                                       tiles.shape.valueWidth - 1)));
  output.map([&](Expr sum, int, int column) {
    return sum * scales[column % scales.size()];
  });
}

} // namespace attn::nvgpu
