#include "lib/Codegen/NVGPU/WarpRows.h"

#include "lib/Codegen/NVGPU/Instructions.h"
#include "lib/Codegen/NVGPU/OutputRows.h"
#include "lib/Codegen/NVGPU/Resources.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {
namespace {

Normalizer normalizerFor(PartialOp op) {
  if (op.getUnnormalized())
    return {.plainScale = op.getScale().convertToDouble()};
  // A score region may give finite mask values, which rule out fusing.
  bool isF32 = getElementTypeOrSelf(op.getQuery()).isF32();
  return {.toLog2 = op.getScale().convertToDouble() * std::numbers::log2e,
          .fuseScale = !isF32 && op.getScore().empty()};
}

} // namespace

WarpRows::WarpRows(PartialOp op, const Operands &operands, Expr first,
                   int count, Expr lane)
    : output(lane.builder(), count, TileShape(op).paddedValueWidth()), op(op),
      operands(operands), lane(lane), normalizer(normalizerFor(op)) {
  Builder &b = lane.builder();
  state = Normalizer::init(b, b.getF32Type(), output.layout.rows);
  Expr origin = first + FragmentLayout::originOf(lane).row;
  for (int i = 0; i < output.layout.rows; ++i) {
    Expr row = origin + FragmentLayout::rowOffset(i);
    exists.push_back(row < operands.rows);
    coordinates.push_back(operands.coordinatesOf(row));
  }
}

/// Unrolled, a mask's loads would all start at once, in registers that are not
/// to spare. So a loop gathers its answers, 32 to a register.
void WarpRows::maskThroughBits(Fragment &scores, Expr firstKey) {
  constexpr int wordBits = 32, atOnce = 4;
  FragmentLayout layout = scores.layout;
  SmallVector<Exprs> rows = coordinates;
  for (Exprs &row : rows)
    row.back() = unhoistable(row.back());
  for (int first = 0; first < layout.columns; first += wordBits) {
    int count = std::min(wordBits, layout.columns - first);
    Exprs words(layout.rows, lane.like(0));
    forLoop(lane.builder(), lane.like(0), count, atOnce, words, [&](Expr bit) {
      Expr start =
          firstKey +
          (bit + first) * (FragmentLayout::columnOffset(atOnce) / atOnce);
      for (auto [word, row] : llvm::zip(words, rows)) {
        Expr answers = lane.like(0);
        for (int i = 0; i < atOnce; ++i)
          answers = answers |
                    inlineMask(op, row, start + FragmentLayout::columnOffset(i))
                            .toI32()
                        << i;
        word = word | answers << bit;
      }
    });
    for (int row = 0; row < layout.rows; ++row)
      for (int bit = 0; bit < count; ++bit) {
        Expr &score = scores.at(row, first + bit);
        score =
            select(notEqual(words[row] & static_cast<int32_t>(1U << bit), 0),
                   score, -INFINITY);
      }
  }
}

Rows WarpRows::softmax(Fragment &products, const KeyTile &keys) {
  Expr firstKey = keys.begin + FragmentLayout::originOf(lane).column;
  auto keyOf = [&](int column) {
    return firstKey + FragmentLayout::columnOffset(column);
  };

  if (!op.getScore().empty())
    products.map([&](Expr product, int row, int column) {
      return inlineScore(op, product, coordinates[row], keyOf(column));
    });
  ifThen(!keys.unmasked, products, [&] {
    if (!op.getMask().getOps<ReadOp>().empty())
      return maskThroughBits(products, firstKey);
    products.map([&](Expr score, int row, int column) {
      Expr visible = inlineMask(op, coordinates[row], keyOf(column));
      return select(visible, score, normalizer.hiddenScore());
    });
  });
  ifThen(keys.end - keys.begin < op.getSchedule().getKeyTile(), products, [&] {
    Expr remaining = keys.end - firstKey;
    products.map([&](Expr score, int, int column) {
      Expr inTile = FragmentLayout::columnOffset(column) < remaining;
      return select(inTile, score, normalizer.hiddenScore());
    });
  });
  return normalizer.step(products, state);
}

void WarpRows::rescale(const Rows &factors) {
  if (normalizer.plainScale)
    return;
  Expr changed = notEqual(factors.front(), 1);
  for (Expr factor : ArrayRef(factors).drop_front())
    changed = changed | notEqual(factor, 1);
  ifThen(anyLane(changed), output, [&] { output.scaleRows(factors); });
}

void WarpRows::storeRow(int row) {
  OutputRow own = {output, row, TileShape(op).valueWidth, lane};
  own.applyEpilogue({op.getEpilogue(), op.getEpilogueCaptures()},
                    coordinates[row], lane.like(0));
  own.store(globalPointer(operands.output,
                          operands.output.offsetOf(coordinates[row])),
            operands.output.elementType, exists[row]);
}

void WarpRows::storeStatistics(int row) {
  auto write = [&](Value memref, Expr value) {
    Strided memory(lane.builder(), memref);
    store(globalPointer(memory, memory.offsetOf(coordinates[row])), value);
  };
  ifThen(exists[row] & equal(lane % 4, 0), {}, [&] {
    write(op.getRowMax(), normalizer.toNatural(state.highest[row]));
    write(op.getRowSum(), state.sum[row]);
  });
}

void WarpRows::finish() {
  for (Expr &sum : state.sum)
    sum = Fragment::sumAcrossLanes(sum);
  output.scaleRows(normalizer.finish(state));
  for (int row = 0; row < output.layout.rows; ++row) {
    storeRow(row);
    if (op.getRowMax())
      storeStatistics(row);
  }
}

} // namespace attn::nvgpu
