#include "lib/Backend/NVGPU/OutputRows.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

/// An element, and whether it belongs to a group.
using Member = std::pair<Expr *, Expr>;

static void normalize(const OutputRow &own, const RowEpilogue &epilogue,
                      ArrayRef<Member> members, int size) {
  Builder &b = own.lane.builder();
  auto meanOf = [&](function_ref<Expr(Expr)> term) {
    Expr sum = f32Constant(b, 0);
    for (auto [element, inside] : members)
      sum = sum + select(inside, term(*element), 0);
    sum = Fragment::sumAcrossLanes(sum);
    return (own.slice ? own.sumAcrossSlices(sum) : sum) / size;
  };

  RowEpilogue::Moments group = epilogue.measure(b, meanOf);
  for (auto [element, inside] : members)
    *element = select(inside, (*element - group.mean) * group.factor, *element);
}

static void normalizeSlice(const OutputRow &own, const ColumnSlice &slice,
                           const RowEpilogue &epilogue, int size) {
  Expr origin = slice.first + FragmentLayout::originOf(own.lane).column;
  forLoop(origin.builder(), origin.like(0), own.width, size, own.matrix,
          [&](Expr group) {
            Expr begin = max(group, slice.begin) - origin;
            Expr end = min(group + size, slice.end) - origin;
            SmallVector<Member> members;
            for (int column = 0; column < own.matrix.layout.columns; ++column) {
              int offset = FragmentLayout::columnOffset(column);
              members.push_back({&own.matrix.at(own.row, column),
                                 (begin <= offset) & (end > offset)});
            }
            normalize(own, epilogue, members, size);
          });
}

/// Normalises the columns from `begin` up to `end`.
static void normalizeGroup(const OutputRow &own, const RowEpilogue &epilogue,
                           int begin, int end) {
  Builder &b = own.lane.builder();
  Expr origin = FragmentLayout::originOf(own.lane).column;
  // The lanes' origins are 0 to 6, so most registers are known to be members.
  SmallVector<Member> members;
  for (int column = 0; column < own.matrix.layout.columns; ++column) {
    int lowest = FragmentLayout::columnOffset(column), highest = lowest + 6;
    if (highest < begin || lowest >= end)
      continue;
    Expr inside = constant(b, b.getI1Type(), 1);
    if (lowest < begin)
      inside = origin >= begin - lowest;
    if (highest >= end)
      inside = inside & (origin < end - lowest);
    members.push_back({&own.matrix.at(own.row, column), inside});
  }
  normalize(own, epilogue, members, end - begin);
}

void OutputRow::applyEpilogue(const RowEpilogue &epilogue,
                              ArrayRef<Expr> coordinates,
                              Expr firstColumn) const {
  auto rewrite = [&](auto part) {
    Expr origin = firstColumn.toI32() + FragmentLayout::originOf(lane).column;
    for (int column = 0; column < matrix.layout.columns; ++column) {
      Expr &element = matrix.at(row, column);
      if (int offset = FragmentLayout::columnOffset(column); offset < width)
        element =
            (epilogue.*part)(element, coordinates, origin + offset, readTable);
    }
  };
  if (epilogue.hasFirstPart())
    rewrite(&RowEpilogue::inlineFirstPart);
  if (NormalizeOp norm = epilogue.getNorm()) {
    int size = width / static_cast<int>(norm.getGroups());
    if (slice)
      normalizeSlice(*this, *slice, epilogue, size);
    for (int begin = 0; !slice && size > 0 && begin < width; begin += size)
      normalizeGroup(*this, epilogue, begin, begin + size);
  }
  if (epilogue.hasSecondPart())
    rewrite(&RowEpilogue::inlineSecondPart);
}

/// Transposes a 4 × 4 matrix that has one row in each of four adjacent lanes.
static void transposeAcrossLanes(MutableArrayRef<Expr> row, Expr lane) {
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

void OutputRow::store(const Strided &output, ArrayRef<Expr> coordinates,
                      Expr exists) const {
  Expr start = elementPointer(output, coordinates);
  Type type = output.elementType;
  int bytes = static_cast<int>(type.getIntOrFloatBitWidth() / 8);
  auto storeAt = [&](Expr origin, int offset, ArrayRef<Expr> values) {
    Expr isOwn = origin < width - offset;
    if (slice) {
      origin = origin + slice->first;
      isOwn =
          (origin >= slice->begin - offset) & (origin < slice->end - offset);
    }
    ifThen(exists & isOwn, {}, [&] {
      nvgpu::store(advance(advance(start, origin * bytes), offset * bytes),
                   values);
    });
  };

  Expr origin = FragmentLayout::originOf(lane).column;
  int columns = matrix.layout.columns;
  if (width * bytes % chunkBytes != 0) {
    for (int column = 0; column < columns; ++column)
      storeAt(origin, FragmentLayout::columnOffset(column),
              matrix.at(row, column).to(type));
    return;
  }
  if (type.isF32()) {
    for (int column = 0; column < columns; column += 2)
      storeAt(origin, FragmentLayout::columnOffset(column),
              {matrix.at(row, column), matrix.at(row, column + 1)});
    return;
  }
  // Four lanes hold a quarter each of four chunks. They trade quarters, and
  // each stores a whole chunk.
  for (int first = 0; first < columns; first += 8) {
    Exprs chunk(4, lane.like(0));
    for (int column = first; column < std::min(first + 8, columns); column += 2)
      chunk[(column - first) / 2] =
          packPair(matrix.at(row, column), matrix.at(row, column + 1), type);
    transposeAcrossLanes(chunk, lane);
    storeAt(origin * 4, FragmentLayout::columnOffset(first), chunk);
  }
}

} // namespace attn::nvgpu
