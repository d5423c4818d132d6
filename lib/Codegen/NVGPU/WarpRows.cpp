#include "lib/Codegen/NVGPU/WarpRows.h"

#include "lib/Codegen/NVGPU/Instructions.h"
#include "lib/Codegen/NVGPU/Resources.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// Whether the products must be scaled one by one. If not, their maximum is
/// taken as they are and the scale joins the exponent's multiplication.
bool scalesEachScore(PartialOp op) {
  return !op.getScore().empty() || op.getScale().convertToDouble() <= 0;
}

Normalizer normalizerFor(PartialOp op) {
  if (scalesEachScore(op))
    return {.toLog2 = std::numbers::log2e};
  return {.toLog2 = op.getScale().convertToDouble() * std::numbers::log2e,
          .fuseScale = !getElementTypeOrSelf(op.getQuery()).isF32()};
}

/// Transposes a 4 × 4 matrix that has one row in each of four adjacent lanes.
void transposeAcrossLanes(MutableArrayRef<Expr> row, Expr lane) {
  for (int distance : {1, 2}) {
    Expr isUpper = notEqual(lane & distance, 0);
    for (int i : {0, 3 - distance}) {
      Expr &low = row[i], &high = row[i + distance];
      Expr received = shuffleXor(select(isUpper, low, high), distance);
      low = select(isUpper, received, low);
      high = select(isUpper, high, received);
    }
  }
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
    coordinates.push_back(operands.coordinatesOf(min(row, operands.rows - 1)));
  }
}

void WarpRows::applyScore(Fragment &scores, Expr firstKey) {
  Expr origin = firstKey + FragmentLayout::originOf(lane).column;
  scores.map([&](Expr product, int row, int column) {
    Expr key = origin + FragmentLayout::columnOffset(column);
    return inlineScore(op, product * op.getScale().convertToDouble(),
                       coordinates[row], key);
  });
}

void WarpRows::applyMask(Fragment &scores, const KeyTile &keys) {
  Expr origin = keys.begin + FragmentLayout::originOf(lane).column;
  Expr remaining = keys.end - origin;
  scores.map([&](Expr score, int row, int column) {
    int offset = FragmentLayout::columnOffset(column);
    Expr visible = inlineMask(op, coordinates[row], origin + offset);
    return select(visible & (offset < remaining), score, -INFINITY);
  });
}

Rows WarpRows::softmax(Fragment &products, const KeyTile &keys) {
  if (scalesEachScore(op))
    applyScore(products, keys.begin);
  Expr isShort = keys.end - keys.begin < op.getSchedule().getKeyTile();
  ifThen(isShort | !keys.unmasked, products,
         [&] { applyMask(products, keys); });
  return normalizer.step(products, state);
}

void WarpRows::storeRow(int row) {
  Type type = operands.output.elementType;
  int width = TileShape(op).valueWidth;
  int bytes = static_cast<int>(type.getIntOrFloatBitWidth() / 8);
  Expr start = globalPointer(operands.output,
                             operands.output.offsetOf(coordinates[row]));
  auto storeAt = [&](Expr origin, int offset, ArrayRef<Expr> values) {
    ifThen(exists[row] & (origin < width - offset), {}, [&] {
      store(advance(advance(start, origin * bytes), offset * bytes), values);
    });
  };

  Expr origin = FragmentLayout::originOf(lane).column;
  int columns = output.layout.columns;
  if (width * bytes % chunkBytes != 0) {
    for (int column = 0; column < columns; ++column)
      storeAt(origin, FragmentLayout::columnOffset(column),
              output.at(row, column).to(type));
    return;
  }
  if (type.isF32()) {
    for (int column = 0; column < columns; column += 2)
      storeAt(origin, FragmentLayout::columnOffset(column),
              {output.at(row, column), output.at(row, column + 1)});
    return;
  }
  // Four lanes hold a quarter each of four chunks. They trade quarters, and
  // each stores a whole chunk.
  for (int first = 0; first < columns; first += 8) {
    Exprs chunk(4, lane.like(0));
    for (int column = first; column < std::min(first + 8, columns); column += 2)
      chunk[(column - first) / 2] =
          packPair(output.at(row, column), output.at(row, column + 1), type);
    transposeAcrossLanes(chunk, lane);
    storeAt(origin * 4, FragmentLayout::columnOffset(first), chunk);
  }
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
  output.scaleRows(Normalizer::finish(state));
  for (int row = 0; row < output.layout.rows; ++row) {
    storeRow(row);
    if (op.getRowMax())
      storeStatistics(row);
  }
}

} // namespace attn::nvgpu
