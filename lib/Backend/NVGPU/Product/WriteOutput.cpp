#include "lib/Backend/NVGPU/Product/WriteOutput.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/Shared/Products.h"
#include "lib/Emit/Regions.h"

using namespace mlir;

namespace attn::nvgpu {

RowPlace RowPlace::inOutput(ProductOp op, const ProductTask &task, Expr row) {
  Exprs at = task.coordinatesOf(row);
  Expr none = constant(row.builder(), at.back().type(), nowhere), offset = none;
  task.forOwnOutput(offset, [&](unsigned output) {
    Strided memory(row.builder(), op.getOutputs()[output]);
    if (op.isCache(output)) {
      CacheRow place(op, memory, at);
      offset = select(place.isInside, place.offset, none);
    } else {
      offset = memory.offsetOf(at);
    }
  });
  return {select(row < task.rows, offset, none), at};
}

RowPlace RowPlace::load(Expr pointer, int rank) {
  Builder &b = pointer.builder();
  RowPlace place = {nvgpu::load(pointer, b.getI64Type()).toIndex()};
  for (int i = 0; i + 1 < rank; ++i)
    place.coordinates.push_back(widenCoordinate(
        nvgpu::load(advance(pointer, 8 + 4 * i), b.getI32Type())));
  return place;
}

void RowPlace::store(Expr pointer) const {
  nvgpu::store(pointer, offset.toI64());
  // The padding is written too, as LLVM widens three loads to one of four.
  Exprs padded = coordinates;
  padded.resize(llvm::alignTo(padded.size(), 2), coordinates.back());
  for (auto [i, coordinate] : llvm::enumerate(padded))
    nvgpu::store(advance(pointer, 8 + 4 * i), coordinate.toI32());
}

Expr SumsLayout::sumAt(Expr row, Term column) const {
  Expr first = row * pitch();
  return first + column.materialize(row.builder(), row.type()) * 4;
}

void SumsLayout::storeRow(Fragment &sums, int row, Expr corner,
                          Expr lane) const {
  Position<Expr> origin = FragmentLayout::originOf(lane);
  Expr pointer = sharedPointer(corner + sumAt(origin.row, origin.column));
  for (int column = 0; column < sums.layout.columns; column += 2)
    store(advance(pointer, 4 * FragmentLayout::columnOffset(column)),
          {sums.at(row, column), sums.at(row, column + 1)});
}

static int64_t rotatedWidth(ProductOp op) {
  return shapeOf(op.getRotation()).back();
}

static bool pairsHalves(ProductOp op, unsigned output) {
  return op.getHeadWidth(output) && op.getPairing() != Pairing::Interleaved;
}

Expr pairColumns(ProductOp op, unsigned output, Expr position) {
  if (!pairsHalves(op, output))
    return position;
  int64_t width = rotatedWidth(op);
  Expr channel = position % op.getHeadWidth(output), moved = channel / 2;
  moved = moved + channel % 2 * (width / 2);
  return select(channel < width, position - channel + moved, position);
}

/// How many neighbouring columns can be treated alike.
static int chooseRun(ProductOp op, unsigned output, bool arePaired) {
  constexpr int wide = 4;
  if (arePaired || (op.isCache(output) &&
                    atColumns(shapeOf(op.getOutputs()[output])) % wide))
    return 1;
  int64_t head = op.getHeadWidth(output);
  if (head == 0)
    return wide;
  int64_t part = rotatedWidth(op) / (pairsHalves(op, output) ? 2 : 1);
  return head % wide == 0 && part % wide == 0 ? wide : 1;
}

namespace {

/// A run of columns of the tile, before rotation.
class ColumnRun {
public:
  /// Emits what the epilogue makes of the columns alone, such as a bias.
  ColumnRun(const OutputWriter &writer, unsigned output, Expr local, int count);

  Exprs compute(Expr row, const RowPlace &place) const;

  /// In the output.
  Expr first;

private:
  const OutputWriter &writer;
  Region &epilogue;
  Expr local;
  SmallVector<IRMapping, 4> known;
};

/// One thread's columns of one output.
class OwnColumns {
public:
  OwnColumns(const OutputWriter &writer, unsigned output, Expr local,
             int count);

  Exprs compute(Expr row, const RowPlace &place) const;
  void store(ArrayRef<std::pair<RowPlace, Exprs>> rows) const;

private:
  Builder &b;
  mutable ProductOp op;
  unsigned output;
  Strided memory;
  ColumnRun own;
  /// Nothing if the partners are among the thread's own.
  std::optional<ColumnRun> partners;
  /// The first column's place in its head, and its offset in its row.
  Expr channel, inRow;
  /// The columns that remain in the tile.
  Expr left;
};

} // namespace

ColumnRun::ColumnRun(const OutputWriter &writer, unsigned output, Expr local,
                     int count)
    : first(writer.task.firstColumn + local), writer(writer),
      epilogue(ProductOp(writer.op).getEpilogues()[output]), local(local),
      known(count) {
  if (writer.arePaired)
    first = pairColumns(writer.op, output, first);
  if (epilogue.empty())
    return;
  for (auto [i, values] : llvm::enumerate(known)) {
    bindRegion(values, epilogue, {}, {}, widenCoordinate(first + i),
               ProductOp(writer.op).getCaptures());
    for (Operation &inner : epilogue.front().without_terminator())
      if (llvm::all_of(inner.getOperands(),
                       [&](Value operand) { return values.contains(operand); }))
        inlineOp(local.builder(), inner, values, readTable);
  }
}

Exprs ColumnRun::compute(Expr row, const RowPlace &place) const {
  Builder &b = row.builder();
  const SumsLayout &layout = writer.layout;
  Expr pointer = sharedPointer(writer.start + layout.sumAt(row, local));
  Exprs sums;
  for (int slice = 0; slice < layout.slices; ++slice) {
    Expr at = advance(pointer, slice * layout.rows * layout.pitch());
    Exprs part = load(at, b.getF32Type(), static_cast<int>(known.size()));
    for (auto [term, sum] : llvm::zip(part, sums))
      term = sum + term;
    sums = part;
  }
  if (epilogue.empty())
    return sums;
  for (auto [sum, ofColumn] : llvm::zip_equal(sums, known)) {
    IRMapping values = ofColumn;
    values.map(epilogue.getArgument(0), sum.value());
    values.map(epilogue.getArguments().drop_front(), unwrap(place.coordinates));
    sum = inlineResults(b, epilogue, values, readTable).front();
  }
  return sums;
}

OwnColumns::OwnColumns(const OutputWriter &writer, unsigned output, Expr local,
                       int count)
    : b(local.builder()), op(writer.op), output(output),
      memory(b, op.getOutputs()[output]), own(writer, output, local, count),
      left(writer.task.columns - local) {
  Expr column = own.first;
  inRow = column.like(0).toIndex();
  if (op.isCache(output)) {
    int64_t width = atColumns(shapeOf(op.getOutputs()[output]));
    inRow = widenCoordinate(column / width) * atHeads(memory.strides);
    column = column % width;
  }
  inRow = inRow + widenCoordinate(column) * atColumns(memory.strides);

  if (!op.getHeadWidth(output))
    return;
  channel = own.first % op.getHeadWidth(output);
  int64_t half = rotatedWidth(op) / 2;
  Expr partner;
  if (pairsHalves(op, output)) {
    int64_t distance = writer.arePaired ? 1 : half;
    partner =
        local + select(channel < half, local.like(double(distance)), -distance);
  } else if (count == 1) {
    partner = local - channel;
    partner = partner + (channel ^ 1);
  } else {
    return;
  }
  partners.emplace(writer, output, select(channel < 2 * half, partner, local),
                   count);
}

Exprs OwnColumns::compute(Expr row, const RowPlace &place) const {
  Exprs elements = own.compute(row, place);
  if (!op.getHeadWidth(output))
    return elements;
  Exprs others = partners ? partners->compute(row, place) : elements;
  Strided table(b, op.getRotation());
  int64_t width = rotatedWidth(op);
  Expr turns = channel < width,
       start = rotationOffset(table, place.coordinates);
  auto read = [&](Expr offset) {
    return load(globalPointer(table, offset), b.getF32Type());
  };
  for (auto [i, element] : llvm::enumerate(elements)) {
    Expr cosine = start + widenCoordinate(select(turns, channel, 0) + i) *
                              table.strides.back();
    Expr turned = element * read(cosine);
    turned = fma(others[partners ? i : i ^ 1], read(cosine + table.rowStride()),
                 turned);
    element = select(turns, turned, element);
  }
  return elements;
}

/// One branch serves all the rows, so that they do not wait for each other.
void OwnColumns::store(ArrayRef<std::pair<RowPlace, Exprs>> rows) const {
  int64_t count = std::ssize(rows.front().second);
  int64_t bytes = memory.elementType.getIntOrFloatBitWidth() / 8;
  Expr stride = atColumns(memory.strides), address = addressOf(memory).toI32();
  Expr areWhole = left >= count;
  if (count > 1)
    areWhole = areWhole & equal(stride, 1);
  for (const auto &[place, elements] : rows) {
    Expr first = address + (place.offset + inRow).toI32() * bytes;
    areWhole = areWhole & notEqual(place.offset, RowPlace::nowhere);
    areWhole = areWhole & equal(first % (count * bytes), 0);
  }
  auto storeRun = [&](const RowPlace &place, size_t column,
                      ArrayRef<Expr> run) {
    Expr first = place.offset + inRow;
    nvgpu::store(globalPointer(memory, first + stride * column),
                 llvm::map_to_vector<4>(run, [&](Expr element) {
                   return element.to(memory.elementType);
                 }));
  };
  ifThen(
      areWhole, {},
      [&] {
        for (const auto &[place, elements] : rows)
          storeRun(place, 0, elements);
      },
      [&] {
        for (const auto &[place, elements] : rows)
          for (auto [i, element] : llvm::enumerate(elements)) {
            Expr isStored = notEqual(place.offset, RowPlace::nowhere);
            ifThen(isStored & (left > i), {},
                   [&] { storeRun(place, i, element); });
          }
      });
}

void OutputWriter::write(Expr thread, int threads) const {
  task.forOwnOutput({}, [&](unsigned output) {
    int run = chooseRun(op, output, arePaired);
    int across = std::min(threads, layout.columns / run),
        down = threads / across;
    // No load moves above a store, so several rows load before any stores.
    int rowsAtOnce = std::clamp(layout.rows / down, 1, 4);
    forLoop(thread.builder(), thread % across * run, task.columns, across * run,
            {}, [&](Expr local) {
              OwnColumns columns(*this, output, local, run);
              forLoop(thread.builder(), thread / across * rowsAtOnce,
                      layout.rows, down * rowsAtOnce, {}, [&](Expr top) {
                        SmallVector<std::pair<RowPlace, Exprs>, 4> rows;
                        for (int i = 0; i < rowsAtOnce; ++i) {
                          RowPlace place = RowPlace::load(
                              sharedPointer(start + layout.placeOf(top + i)),
                              layout.rank);
                          rows.emplace_back(place,
                                            columns.compute(top + i, place));
                        }
                        columns.store(rows);
                      });
            });
  });
}

} // namespace attn::nvgpu
