#include "lib/Backend/CPU/Backward/Terms.h"

#include "lib/Backend/CPU/Tables.h"

using namespace mlir;

namespace attn::cpu {

Variation variationOf(Dependence on) {
  if (on.score)
    return Variation::Pair;
  if (on.key && on.query)
    return on.isOnDiagonals() ? Variation::Diagonal : Variation::Pair;
  if (on.key)
    return Variation::Key;
  return on.query ? Variation::Query : Variation::Nothing;
}

Line::Line(const Tile &tile, const Queries &queries, Variation along)
    : isDiagonal(along == Variation::Diagonal), lastRow(queries.count - 1),
      length(isDiagonal ? tile.keys + lastRow : tile.keys) {}

Buffer Line::allocate(const Tile &tile, Type element) {
  return Buffer::scratch(tile.b, element,
                         {tile.mostSlots + tile.mostRows + 2 * tile.lanes});
}

Terms::Terms(const Tile &tile, const PairCode &code,
             const Dependences &dependences)
    : tile(tile), code(code) {
  auto isWorthALine = [&](Value value) {
    Dependence on = dependences.of(value);
    Variation along = variationOf(on);
    // One read for a key is as cheap as a load from a line.
    return (along == Variation::Key && (on.reads > 1 || on.hasFunction)) ||
           (along == Variation::Diagonal && (on.reads > 0 || on.hasFunction));
  };
  for (Value term : dependences.findLargest(isWorthALine)) {
    // A vector of i1 would be loaded as packed bits.
    Type type =
        term.getType().isInteger(1) ? tile.b.getI32Type() : term.getType();
    tabulated.push_back(
        {term, variationOf(dependences.of(term)), Line::allocate(tile, type)});
  }
  auto findAll = [&](Variation along) {
    return dependences.findLargest([&](Value value) {
      return variationOf(dependences.of(value)) == along;
    });
  };
  ofRows = findAll(Variation::Query);
  Expr zero = indexConstant(tile.b, 0);
  IRMapping known;
  code.bind(known, tile.coordinatesOf({zero}, zero), zero.toI32());
  for (Value term : findAll(Variation::Nothing))
    constants.map(
        term, inlineValue(tile.b, code.region, term, known, readTable).value());
}

void Terms::fill(const Queries &queries) const {
  for (Variation along : {Variation::Key, Variation::Diagonal}) {
    auto own = llvm::make_filter_range(
        tabulated, [&](const Tabulated &x) { return x.along == along; });
    if (own.empty())
      continue;
    // The last group of a row may begin at the line's last position.
    Line line(tile, queries, along);
    Exprs row = tile.coordinatesOf(queries, line.lastRow);
    forLoop(tile.b, 0, line.length + tile.lanes, tile.lanes, {}, [&](Expr at) {
      IRMapping known = constants;
      code.bind(known, row, tile.keysAt(at));
      for (const Tabulated &x : own)
        x.line.store(inlineValue(tile.b, code.region, x.term, known,
                                 ColumnLanesReader{tile.lanes})
                         .to(getElementTypeOrSelf(x.line.memref.type())),
                     {at});
    });
  }
}

IRMapping Terms::computeRow(const Queries &queries, Expr row) const {
  IRMapping known = constants;
  code.bind(known, tile.coordinatesOf(queries, row), tile.firstKey.toI32());
  for (Value term : ofRows)
    inlineValue(tile.b, code.region, term, known, readTable);
  return known;
}

void Terms::recall(IRMapping &known, const Queries &queries, Expr row,
                   Expr slot) const {
  code.bind(known, tile.coordinatesOf(queries, row), tile.keysAt(slot));
  for (const auto &[term, along, line] : tabulated) {
    Expr value = line.load({Line(tile, queries, along).positionOf(row, slot)},
                           tile.lanes);
    known.map(
        term,
        (term.getType().isInteger(1) ? notEqual(value, 0) : value).value());
  }
}

} // namespace attn::cpu
