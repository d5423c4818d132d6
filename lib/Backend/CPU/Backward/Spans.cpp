#include "lib/Backend/CPU/Backward/Spans.h"

#include "lib/Backend/CPU/Tables.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::cpu {

static Span emptySpan(Builder &b) {
  return {indexConstant(b, kMaxSize), indexConstant(b, 0)};
}

static Span loadSpan(const Buffer &spans, Expr position) {
  return {spans.load({position, 0}), spans.load({position, 1})};
}

static void storeSpan(Span span, const Buffer &spans, Expr position) {
  spans.store(span.begin, {position, 0});
  spans.store(span.end, {position, 1});
}

static void widen(const Buffer &spans, Expr position, Span part) {
  Span span = loadSpan(spans, position);
  storeSpan({min(span.begin, part.begin), max(span.end, part.end)}, spans,
            position);
}

Spans::Spans(const Tile &tile) : tile(tile), b(tile.b) {
  auto allocate = [&](int64_t count) {
    return Buffer::scratch(b, b.getIndexType(), {count, 2});
  };
  words = Buffer::scratch(
      b, b.getI32Type(),
      {tile.mostRows, llvm::alignTo(tile.mostSlots / tile.lanes, tile.lanes)});
  rows = allocate(tile.mostRows);
  blocks = allocate(tile.mostRows / tile.blocking.rows);
  panels = allocate(tile.mostSlots / tile.panelSlots);
}

void Spans::runMask(Expr row) const {
  Exprs coordinates = tile.coordinatesOf(queries, row);
  Region &mask = tile.op.getMask();
  Expr groups = ceilDiv(tile.keys, tile.lanes);
  forLoop(b, 0, groups, 1, {}, [&](Expr group) {
    Expr visible = constant(b, b.getI1Type(), 1);
    if (!mask.empty()) {
      IRMapping known;
      bindRegion(known, mask, {}, coordinates, tile.keysAt(group * tile.lanes),
                 tile.op.getCaptures());
      visible =
          inlineResults(b, mask, known, ColumnLanesReader{tile.lanes}).front();
    }
    words.store(toBits(broadcast(visible, tile.lanes)), {row, group});
  });
  Expr last = groups - 1;
  Expr existing = (1 << (tile.keys - last * tile.lanes).toI32()) - 1;
  words.store(words.load({row, last}) & existing, {row, last});
}

Span Spans::findSlots(Expr row) const {
  int64_t lanes = tile.lanes;
  Expr groups = ceilDiv(tile.keys, lanes);
  Span span = emptySpan(b);
  forLoop(b, 0, groups, lanes, {span}, [&](Expr first) {
    Expr seen = toBits(notEqual(words.load({row, first}, lanes), 0) &
                       (laneNumbers(b, lanes) < (groups - first).toI32()));
    Expr below(b, math::CountTrailingZerosOp::create(b, seen.value()));
    Expr above(b, math::CountLeadingZerosOp::create(b, seen.value()));
    Expr begin = min(span.begin, (first + below.toIndex()) * lanes);
    Expr end = (first + (32 - above).toIndex()) * lanes;
    span = {select(equal(seen, 0), span.begin, begin),
            select(equal(seen, 0), span.end, end)};
  });
  return span;
}

void Spans::evaluate(const Queries &step) {
  queries = step;
  ifThen(queries.masked, {}, [&] {
    int64_t height = tile.blocking.rows, width = tile.panelSlots;
    forLoop(b, 0, ceilDiv(queries.count, height), 1, {},
            [&](Expr block) { storeSpan(emptySpan(b), blocks, block); });
    forLoop(b, 0, tile.paddedKeys / width, 1, {},
            [&](Expr panel) { storeSpan(emptySpan(b), panels, panel); });
    // A pass of its own, since a vector waits long for its lanes' stores.
    forLoop(b, 0, queries.count, 1, {}, [&](Expr row) { runMask(row); });
    forLoop(b, 0, queries.count, 1, {}, [&](Expr row) {
      Span seen = findSlots(row);
      storeSpan(seen, rows, row);
      widen(blocks, row / height, seen);
      forLoop(b, seen.begin / width, ceilDiv(seen.end, width), 1, {},
              [&](Expr panel) { widen(panels, panel, {row, row + 1}); });
    });
  });
}

Span Spans::lookUp(const Buffer &spans, Expr position, Expr whole) const {
  Span span = {whole.like(0), whole};
  ifThen(queries.masked, {span}, [&] { span = loadSpan(spans, position); });
  return span;
}

Span Spans::slotsOfRow(Expr row) const { return lookUp(rows, row, tile.keys); }

Span Spans::slotsOfBlock(Expr firstRow) const {
  return lookUp(blocks, firstRow / tile.blocking.rows, tile.keys);
}

Span Spans::rowsOfPanel(Expr firstSlot) const {
  return lookUp(panels, firstSlot / tile.panelSlots, queries.count);
}

Expr Spans::isVisible(Expr row, Expr slot) const {
  Expr bits = 1 << laneNumbers(b, tile.lanes);
  return notEqual(words.load({row, slot / tile.lanes}) & bits, 0);
}

} // namespace attn::cpu
