#include "lib/Backend/NVGPU/Recurrence/TokenRows.h"

#include "dialect/MapTensors.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"

using namespace mlir;

namespace attn::nvgpu {

int widthOf(const Strided &matrix) {
  return static_cast<int>(matrix.sizes.back().asConstant().value_or(0));
}

/// Whether the lane's column of the 32 from `first` on lies in [begin, end).
static Expr isAmong(Expr lane, int first, int begin, int end) {
  Expr isInside = constant(lane.builder(), lane.builder().getI1Type(), 1);
  if (first < begin)
    isInside = lane >= begin - first;
  return first + warpSize > end ? isInside & (lane < end - first) : isInside;
}

static Expr columnOf(Expr lane, int first, int width) {
  return first + warpSize > width ? min(lane + first, width - 1) : lane + first;
}

static Expr sumOverWarp(Expr part) {
  for (int distance = 1; distance < warpSize; distance *= 2)
    part = part + shuffleXor(part, distance);
  return part;
}

Expr loadStored(const Strided &matrix, ArrayRef<Expr> at) {
  return load(elementPointer(matrix, at), matrix.elementType);
}

FetchedRow::FetchedRow(const Strided &matrix, Expr row, Expr exists, Expr lane)
    : width(widthOf(matrix)) {
  stored.assign(llvm::divideCeil(width, warpSize),
                constant(lane.builder(), matrix.elementType, 0));
  ifThen(exists, stored, [&] {
    for (int first = 0; first < width; first += warpSize)
      stored[first / warpSize] =
          loadStored(matrix, {row, columnOf(lane, first, width)});
  });
}

Exprs FetchedRow::unpack(Expr lane) const {
  Exprs row;
  for (int first = 0; first < width; first += warpSize) {
    Expr element = stored[first / warpSize].toF32();
    row.push_back(select(isAmong(lane, first, 0, width), element, 0));
  }
  return row;
}

Expr factorOfRow(ArrayRef<Expr> row, double scale,
                 const std::optional<APFloat> &epsilon) {
  Expr factor = row.front().like(scale);
  if (!epsilon)
    return factor;
  Expr squares = factor.like(0);
  for (Expr element : row)
    squares = fma(element, element, squares);
  return factor / sqrt(sumOverWarp(squares) + epsilon->convertToDouble());
}

/// Normalises the columns from `begin` up to `end`.
static void normalizeGroup(MutableArrayRef<Expr> row, Expr lane,
                           const RowEpilogue &epilogue, int begin, int end) {
  SmallVector<std::pair<Expr *, Expr>> members;
  for (int i = begin / warpSize; i * warpSize < end; ++i)
    members.push_back({&row[i], isAmong(lane, i * warpSize, begin, end)});
  auto meanOf = [&](function_ref<Expr(Expr)> term) {
    Expr sum = row.front().like(0);
    for (auto [element, inside] : members)
      sum = sum + select(inside, term(*element), 0);
    return sumOverWarp(sum) / (end - begin);
  };
  RowEpilogue::Moments group = epilogue.measure(lane.builder(), meanOf);
  for (auto [element, inside] : members)
    *element = select(inside, (*element - group.mean) * group.factor, *element);
}

void finishRow(const ChunkOperands &operands, Expr position, Expr lane,
               function_ref<Expr(Expr)> elementAt) {
  const RowEpilogue &epilogue = operands.epilogue;
  const Strided &output = *operands.output;
  int width = widthOf(output);
  Exprs coordinates = operands.coordinatesAt(position), columns, row;
  for (int first = 0; first < width; first += warpSize) {
    columns.push_back(columnOf(lane, first, width));
    row.push_back(elementAt(columns.back()));
  }

  auto rewrite = [&](auto part) {
    Expr origin = operands.firstColumn.toI32();
    for (auto [element, column] : llvm::zip_equal(row, columns))
      element =
          (epilogue.*part)(element, coordinates, origin + column, readTable);
  };
  if (epilogue.hasFirstPart())
    rewrite(&RowEpilogue::inlineFirstPart);
  if (NormalizeOp norm = epilogue.getNorm()) {
    int size = width / static_cast<int>(norm.getGroups());
    for (int begin = 0; size > 0 && begin < width; begin += size)
      normalizeGroup(row, lane, epilogue, begin, begin + size);
  }
  if (epilogue.hasSecondPart())
    rewrite(&RowEpilogue::inlineSecondPart);

  for (int first = 0; first < width; first += warpSize)
    ifThen(isAmong(lane, first, 0, width), {}, [&] {
      Expr pointer = elementPointer(output, {coordinates.back(), lane + first});
      store(pointer, row[first / warpSize].to(output.elementType));
    });
}

} // namespace attn::nvgpu
