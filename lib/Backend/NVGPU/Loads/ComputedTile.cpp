#include "lib/Backend/NVGPU/Loads/ComputedTile.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/LLVMIR/LLVMAttrs.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// A warp takes a group of 32 rows in each round. If there are more warps than
/// groups, each takes a part of those rows' columns.
struct Division {
  Division(int rows, int threads)
      : groups(llvm::divideCeilSigned(rows, warpSize)),
        atOnce(std::min(groups, threads / warpSize)),
        parts(threads / warpSize / atOnce),
        rounds(llvm::divideCeilSigned(groups, atOnce)) {}

  int groups, atOnce, parts, rounds;
};

/// A thread's share of one round.
struct Share {
  Share(int rows, int threads, Expr round) : rows(rows) {
    Division division(rows, threads);
    Expr thread = threadIndex(round.builder()) % threads;
    Expr warp = threads > warpSize ? uniform(thread / warpSize) : round.like(0);
    parts = division.parts;
    part = parts > 1 ? warp / division.atOnce : warp.like(0);
    // Hoisted out of the loop, each copy's address would hold a register.
    lane = unhoistable(thread) % warpSize;
    firstRow = (warp % division.atOnce + round * division.atOnce) * warpSize;
    isBusy = constant(round.builder(), round.builder().getI1Type(), 1);
    if (division.atOnce * parts * warpSize < threads)
      isBusy = warp < division.atOnce * parts;
    if (division.groups % division.atOnce != 0)
      isBusy = isBusy & (firstRow < rows);
  }

  /// For a row of the group.
  Expr exists(Expr row) const {
    return rows % warpSize == 0 ? isBusy.like(1) : firstRow + row < rows;
  }

  int rows, parts;
  Expr part, lane, firstRow, isBusy;
};

/// Each lane knows where its own row's box lies in the table.
class BoxCopy {
public:
  /// The address in shared memory for a byte of one of the tile's rows.
  using Place = function_ref<Expr(Expr row, Expr byte)>;

  BoxCopy(const StagedBox &box, RowCode &code, const Share &share, Place place);
  void emit() const;

private:
  Expr isRegular() const;
  void copyGranules() const;
  void copyElements() const;

  const StagedBox &box;
  const Share &share;
  Builder &b;
  Strided table;
  Exprs corner;
  Expr isNeeded;
  Place place;
};

} // namespace

BoxCopy::BoxCopy(const StagedBox &box, RowCode &code, const Share &share,
                 Place place)
    : box(box), share(share), b(share.lane.builder()),
      table(b, code.valueAt(ReadOp(box.read).getTable(), 0)), place(place) {
  ReadOp read = box.read;
  table.elementType = b.getIntegerType(8 * box.elementBytes);
  for (auto [index, anchor, extent, size] :
       llvm::zip(read.getIndices(), box.anchor, box.extents, table.sizes)) {
    Expr at = code.valueAt(index, box.column) - anchor;
    corner.push_back(extent > 1 ? at : clamp(at, 0, size.to(at.type()) - 1));
  }
  isNeeded = code.mayNeed(box.guards, read.getTable());
}

/// Whether the box is one aligned run of bytes.
Expr BoxCopy::isRegular() const {
  Expr start = addressOf(table) + table.offsetOf(corner) * box.elementBytes;
  Expr all = equal(start & (box.granule - 1), 0);
  int64_t dense = 1;
  for (auto [at, extent, size, stride] : llvm::reverse(
           llvm::zip(corner, box.extents, table.sizes, table.strides))) {
    if (extent > 1)
      all = all & equal(stride, dense) & (at >= 0) &
            (at <= size.to(at.type()) - extent);
    dense *= extent;
  }
  return all;
}

/// Neighbouring lanes copy neighbouring bytes, of a row that another has found.
void BoxCopy::copyGranules() const {
  int used = box.bytes / box.granule, count = box.paddedBytes() / box.granule;
  int rows = box.pitch ? warpSize : 1;
  int across =
      std::min<int>(std::bit_ceil<unsigned>(count),
                    box.pitch ? SwizzledLayout::chunksInPanel : warpSize);
  int down = warpSize / across;
  Expr own = addressOf(table) + table.offsetOf(corner) * box.elementBytes;
  own = select(isNeeded, own.toI64(), 0);
  Expr column = share.lane % across;
  Expr top = share.part * down + share.lane / across;

  rows = std::min(rows, share.rows);
  for (int first = 0; first < rows; first += down * share.parts) {
    Expr row = top + first, address = readLane(own, row % warpSize);
    Expr exists = share.exists(row), bytes = row.like(box.granule);
    if (first + down * share.parts > rows)
      exists = exists & (row < rows);
    if (!box.pitch)
      exists = exists & equal(share.firstRow, 0);
    if (!isNeeded.asConstant())
      bytes = select(equal(address, 0), 0, bytes);
    Expr from = advance(globalPointerAt(address), column * box.granule);
    for (int left = 0; left < count; left += across)
      ifThen(left + across <= count ? exists : exists & (column < count - left),
             {}, [&] {
               nvgpu::copyAsync(
                   place(share.firstRow + row, (column + left) * box.granule),
                   advance(from, left * box.granule), box.granule,
                   left + across <= used || used == count
                       ? bytes
                       : select(column < used - left, bytes, 0));
             });
  }
}

static void forbidUnrolling(Operation *loop) {
  MLIRContext *context = loop->getContext();
  auto unroll = LLVM::LoopUnrollAttr::get(
      context, /*disable=*/BoolAttr::get(context, true), {}, {}, {}, {}, {},
      {});
  loop->setAttr("loop_annotation", LLVM::LoopAnnotationAttr::get(
                                       context, {}, {}, {}, unroll, {}, {}, {},
                                       {}, {}, {}, {}, {}, {}, {}, {}));
}

/// For any strides. Each lane copies its own row.
void BoxCopy::copyElements() const {
  int count = box.paddedBytes() / box.elementBytes;
  Expr exists = box.pitch ? share.exists(share.lane)
                          : equal(share.firstRow + share.lane, 0);
  Expr end = select(exists, share.lane.like(count), 0);
  forLoop(b, share.part, end, share.parts, {}, [&](Expr number) {
    forbidUnrolling(b.getBlock()->getParentOp());
    Exprs at = corner;
    Expr rest = number, element = constant(b, table.elementType, 0);
    for (auto [index, extent, size] :
         llvm::reverse(llvm::zip(at, box.extents, table.sizes)))
      if (extent > 1) {
        index = clamp(index + (rest % extent).to(index.type()), 0,
                      size.to(index.type()) - 1);
        rest = rest / extent;
      }
    ifThen(isNeeded, element, [&] {
      element = load(elementPointer(table, at), table.elementType);
    });
    store(place(share.firstRow + share.lane, number * box.elementBytes),
          element);
  });
}

void BoxCopy::emit() const {
  if (!box.granule)
    return copyElements();
  ifThen(
      anyLane(isNeeded & !isRegular()), {}, [&] { copyElements(); },
      [&] { copyGranules(); });
}

ComputedTile::Held ComputedTile::holdNothing(Builder &b) const {
  Exprs zeros;
  for (auto [read, column] : plan.held)
    zeros.push_back(constant(b, read.getType(), 0));
  return Held(Division(plan.cut.rows, threads).rounds, zeros);
}

static Exprs locateRow(const LoadPlan &plan, ComputedTile::Locate locate,
                       const Share &share) {
  Expr row = share.firstRow + share.lane;
  return locate(plan.cut.rows % warpSize ? min(row, plan.cut.rows - 1) : row);
}

void ComputedTile::request(Expr staging, Locate locate, Held &held) const {
  for (auto [round, own] : llvm::enumerate(held)) {
    Share share(plan.cut.rows, threads, staging.like(double(round)));
    ifThen(share.isBusy, own, [&] {
      RowCode code(plan, locateRow(plan, locate, share));
      for (auto [value, source] : llvm::zip_equal(own, plan.held))
        value = code.valueAt(source.first->getResult(0), source.second);
      for (const StagedBox &box : plan.boxes)
        BoxCopy(box, code, share, [&](Expr row, Expr byte) {
          return sharedPointer(staging + box.offset + row * box.pitch + byte);
        }).emit();
    });
  }
}

void ComputedTile::copyAsync(Locate locate, const SharedTile &tile) const {
  int bytes = static_cast<int>(tile.type.getIntOrFloatBitWidth() / 8);
  for (int round : llvm::seq(Division(plan.cut.rows, threads).rounds)) {
    Share share(plan.cut.rows, threads, tile.offset.like(round));
    ifThen(share.isBusy, {}, [&] {
      RowCode code(plan, locateRow(plan, locate, share));
      for (const StagedBox &box : plan.boxes)
        BoxCopy(box, code, share, [&](Expr row, Expr byte) {
          return tile.pointerTo(row, byte / bytes + box.firstColumn);
        }).emit();
      Expr zero = share.lane.like(0);
      for (int byte = plan.cut.columns * bytes;
           byte % SwizzledLayout::panelBytes != 0; byte += chunkBytes)
        ifThen(share.exists(share.lane) & equal(share.part, 0), {}, [&] {
          store(
              tile.pointerTo(share.firstRow + share.lane, zero + byte / bytes),
              Exprs(4, zero));
        });
    });
  }
}

/// Writes one of the `parts` of a row.
static void writeChunks(RowCode code, const LoadPlan &plan,
                        const SharedTile &tile, Expr row, int part, int parts) {
  int inChunk = tile.type.isF32() ? 4 : 8;
  int used = llvm::divideCeilSigned(plan.cut.columns, inChunk);
  int end = part + 1 < parts
                ? used * (part + 1) / parts
                : tile.layout.panels() * SwizzledLayout::chunksInPanel;
  for (int chunk = used * part / parts; chunk < end; ++chunk) {
    Exprs words;
    for (int column = chunk * inChunk; words.size() < 4;) {
      Expr element = code.elementAt(column++);
      words.push_back(
          tile.type.isF32()
              ? element
              : packPair(element, code.elementAt(column++), tile.type));
    }
    store(sharedPointer(tile.offset + tile.layout.offsetOf<Expr>(
                                          {row, row.like(0)}, {0, chunk})),
          words);
  }
}

/// Halves the range, as a chain of tests would become an indirect jump.
static void branchOn(Expr number, int begin, int end,
                     function_ref<void(int)> body) {
  if (end - begin == 1)
    return body(begin);
  int middle = (begin + end) / 2;
  ifThen(
      number < middle, {}, [&] { branchOn(number, begin, middle, body); },
      [&] { branchOn(number, middle, end, body); });
}

void ComputedTile::convert(Expr staging, Locate locate, const Held &held,
                           const SharedTile &tile) const {
  Builder &b = staging.builder();
  auto convertRound = [&](Expr round) {
    Share share(plan.cut.rows, threads, round);
    Exprs own = held.front();
    for (auto [i, later] : llvm::drop_begin(llvm::enumerate(held)))
      for (auto [value, other] : llvm::zip_equal(own, later))
        value = select(equal(round, i), other, value);
    ifThen(share.isBusy & share.exists(share.lane), {}, [&] {
      Expr row = share.firstRow + share.lane;
      RowCode code(plan, locate(row));
      code.takeStaged(staging, row, own);
      branchOn(share.part, 0, share.parts, [&](int part) {
        writeChunks(code, plan, tile, row, part, share.parts);
      });
    });
  };
  if (held.size() == 1)
    return convertRound(staging.like(0));
  forLoop(b, staging.like(0), held.size(), 1, {}, convertRound);
}

RowCode ComputedTile::getRow(Expr staging, Locate locate, const Held &held,
                             int round) const {
  assert(plan.cut.rows % threads == 0 && "warps would share rows");
  Expr row = threadIndex(staging.builder()) % threads + round * threads;
  RowCode code(plan, locate(row));
  code.takeStaged(staging, row, held[round]);
  return code;
}

} // namespace attn::nvgpu
