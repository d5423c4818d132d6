#include "lib/Backend/CPU/Backward/Sums.h"

#include "lib/Backend/CPU/Tables.h"

using namespace mlir;

namespace attn::cpu {

constexpr int64_t kCacheEntries = 64;

static bool isLine(Variation along) {
  return along == Variation::Key || along == Variation::Diagonal;
}

static Expr addLanes(Expr vector) { return laneOf(sumEach(vector), 0); }

static void addVector(Expr terms, const Place &to) {
  int64_t lanes = cast<VectorType>(terms.type()).getNumElements();
  to.buffer.store(to.buffer.load(to.indices, lanes) + terms, to.indices);
}

static void clear(const Tile &tile, const Buffer &line) {
  int64_t size = shapeOf(line.memref).front() / tile.lanes * tile.lanes;
  forLoop(tile.b, 0, size, tile.lanes, {}, [&](Expr position) {
    line.store(floatVector(tile.b, tile.lanes, 0), {position});
  });
}

Accumulation::Accumulation(const Tile &tile, const PairCode &code,
                           const Dependences &dependences, AccumulateOp op)
    : tile(tile), code(code), b(tile.b), op(op),
      sum(b, tile.op.getSums()[op.getSum()]), flat({b, sum.flat()}),
      along(variationOf(dependences.of(op.getIndices()))) {
  auto varies = [&](Value index) {
    return dependences.of(index).key || dependences.of(index).score;
  };
  auto indices = op.getIndices();
  if (auto first = llvm::find_if(indices, varies);
      llvm::count_if(indices, varies) == 1 && dependences.isKey(*first))
    keyDimension = first - indices.begin();

  if (along == Variation::Nothing) {
    partial = Buffer::scratch(b, b.getF64Type(), {1});
    partial.store(constant(b, b.getF64Type(), 0), {0});
  } else if (isLine(along)) {
    partial = Line::allocate(tile, b.getF32Type());
    clear(tile, partial);
  }
  if (keyDimension || along == Variation::Nothing || along == Variation::Query)
    return;
  tags = Buffer::scratch(b, b.getI64Type(), {kCacheEntries});
  owed = Buffer::scratch(b, b.getF64Type(), {kCacheEntries});
  forLoop(b, 0, kCacheEntries, 1, {}, [&](Expr entry) {
    tags.store(constant(b, b.getI64Type(), 0), {entry});
    owed.store(constant(b, b.getF64Type(), 0), {entry});
  });
  isCached = true;
}

Exprs Accumulation::findIndices(IRMapping &known) const {
  Exprs indices;
  for (auto [index, size] : llvm::zip_equal(op.getIndices(), sum.sizes)) {
    Expr own = inlineValue(b, code.region, index, known,
                           ColumnLanesReader{tile.lanes});
    indices.push_back(
        clamp(own, 0, size.to(getElementTypeOrSelf(own.type())) - 1));
  }
  return indices;
}

/// A term of 0 may be a hidden pair's, for which the sum need have no element.
void Accumulation::addElement(Expr term, Expr offset) const {
  ifThen(notEqual(term, 0), {},
         [&] { flat.store(flat.load({offset}) + term, {offset}); });
}

void Accumulation::evict(Expr entry) const {
  Expr total = owed.load({entry}).toF32();
  addElement(total, tags.load({entry}).toIndex());
  owed.store(constant(b, b.getF64Type(), 0), {entry});
}

void Accumulation::addThroughCache(Expr term, Expr offset) const {
  if (!isCached)
    return addElement(term, offset);
  Expr entry = offset & (kCacheEntries - 1), tag = offset.toI64();
  ifThen(notEqual(tags.load({entry}), tag), {}, [&] {
    evict(entry);
    tags.store(tag, {entry});
  });
  Expr total = owed.load({entry});
  owed.store(total + term.to(total.type()), {entry});
}

/// Adds the first `count` lanes, each at its own indices. They often agree, as
/// in a table of blocks or of clipped distances.
void Accumulation::scatter(IRMapping &known, Expr terms, Expr count) const {
  Exprs indices = findIndices(known), firsts;
  Expr agree = count >= tile.lanes;
  for (Expr &index : indices) {
    index = broadcast(index.toI32(), tile.lanes);
    firsts.push_back(laneOf(index, 0));
    agree = agree & allOf(equal(index, firsts.back()));
  }
  auto addEach = [&] {
    Buffer lanes = Buffer::scratch(b, b.getF32Type(), {tile.lanes});
    Buffer places =
        Buffer::scratch(b, b.getI32Type(), {indices.size(), tile.lanes});
    lanes.store(terms, {0});
    for (auto [i, index] : llvm::enumerate(indices))
      places.store(index, {i, 0});
    forLoop(b, 0, min(count, tile.lanes), 1, {}, [&](Expr lane) {
      Exprs own;
      for (size_t i = 0; i < indices.size(); ++i)
        own.push_back(places.load({i, lane}));
      addThroughCache(lanes.load({lane}), sum.offsetOf(own));
    });
  };
  ifThen(
      agree, {},
      [&] { addThroughCache(addLanes(terms), sum.offsetOf(firsts)); }, addEach);
}

void Accumulation::addGroup(IRMapping &known, Expr terms, Expr slot) const {
  auto addEach = [&] { scatter(known, terms, tile.keys - slot); };
  if (!keyDimension)
    return addEach();
  Exprs indices = findIndices(known);
  Expr key = indices[*keyDimension] = tile.firstKey + slot;
  // The keys past the tile's end are another task's.
  Expr end = min(tile.firstKey + tile.keys, sum.sizes[*keyDimension]);
  ifThen(
      equal(sum.strides[*keyDimension], 1) & (key + tile.lanes <= end), {},
      [&] { addVector(terms, {flat, {sum.offsetOf(indices)}}); }, addEach);
}

void Accumulation::startRow() { rowSum = floatVector(b, tile.lanes, 0); }

void Accumulation::add(IRMapping &known, Expr terms, const Queries &queries,
                       Expr row, Expr slot, const std::optional<Place> &run) {
  if (isLine(along))
    addVector(terms,
              {partial, {Line(tile, queries, along).positionOf(row, slot)}});
  else if (along != Variation::Pair)
    rowSum = rowSum + terms;
  else if (run)
    addVector(terms, *run);
  else
    addGroup(known, terms, slot);
}

void Accumulation::finishRow(IRMapping known) const {
  if (along == Variation::Query)
    addElement(addLanes(rowSum), sum.offsetOf(findIndices(known)));
  if (along == Variation::Nothing)
    partial.store(partial.load({0}) + addLanes(rowSum).to(b.getF64Type()), {0});
}

void Accumulation::finishStep(const Queries &queries) const {
  if (!isLine(along))
    return;
  Line line(tile, queries, along);
  Exprs row = tile.coordinatesOf(queries, line.lastRow);
  forLoop(b, 0, line.length, tile.lanes, {}, [&](Expr position) {
    IRMapping known;
    code.bind(known, row, tile.keysAt(position));
    Expr terms = partial.load({position}, tile.lanes);
    if (line.isDiagonal)
      scatter(known, terms, line.length - position);
    else
      addGroup(known, terms, position);
  });
  clear(tile, partial);
}

void Accumulation::finishTile() const {
  if (isCached)
    forLoop(b, 0, kCacheEntries, 1, {}, [&](Expr entry) { evict(entry); });
  if (along != Variation::Nothing)
    return;
  Expr zero = indexConstant(b, 0);
  IRMapping known;
  code.bind(known, tile.coordinatesOf({zero}, zero), zero.toI32());
  addElement(partial.load({0}).toF32(), sum.offsetOf(findIndices(known)));
}

} // namespace attn::cpu
