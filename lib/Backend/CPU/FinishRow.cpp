#include "lib/Backend/CPU/FinishRow.h"

#include "lib/Backend/CPU/Tables.h"

using namespace mlir;

namespace attn::cpu {

static void normalizeGroup(const RowEpilogue &epilogue, const ScratchRow &row,
                           Expr begin, Expr size) {
  Builder &b = size.builder();
  int64_t lanes = row.lanes;
  bool isWhole = (size % lanes).asConstant() == 0;
  // A group may share its first and its last vector with its neighbours.
  auto forEachVector = [&](const Carried &carried, auto body) {
    Expr first = isWhole ? begin : begin / lanes * lanes;
    forLoop(b, first, begin + size, lanes, carried, [&](Expr column) {
      Expr inside = constant(b, b.getI1Type(), 1);
      if (!isWhole) {
        Expr own = laneNumbers(b, lanes) + (column - begin).toI32();
        inside = own >= 0;
        inside = inside & (own < size.toI32());
      }
      body(row.buffer.load({row.row, column}, lanes), inside, column);
    });
  };
  auto meanOf = [&](function_ref<Expr(Expr)> term) {
    Expr sum = floatVector(b, lanes, 0);
    forEachVector(sum, [&](Expr x, Expr inside, Expr) {
      sum = sum + select(inside, term(x), 0);
    });
    Expr total = laneOf(sumEach(sum), 0);
    return total / size.toF32();
  };

  RowEpilogue::Moments group = epilogue.measure(b, meanOf);
  forEachVector({}, [&](Expr x, Expr inside, Expr column) {
    row.buffer.store(select(inside, (x - group.mean) * group.factor, x),
                     {row.row, column});
  });
}

void applyEpilogue(const RowEpilogue &epilogue, const ScratchRow &row,
                   ArrayRef<Expr> coordinates) {
  Builder &b = row.width.builder();
  auto rewrite = [&](auto part) {
    forLoop(b, 0, row.width, row.lanes, {}, [&](Expr column) {
      Expr columns = laneNumbers(b, row.lanes).toIndex() + column;
      Expr x = row.buffer.load({row.row, column}, row.lanes);
      x = (epilogue.*part)(x, coordinates, columns,
                           ColumnLanesReader{row.lanes});
      row.buffer.store(x, {row.row, column});
    });
  };

  if (epilogue.hasFirstPart())
    rewrite(&RowEpilogue::inlineFirstPart);
  if (NormalizeOp norm = epilogue.getNorm()) {
    Expr size = row.width / norm.getGroups();
    forLoop(b, 0, norm.getGroups(), 1, {}, [&](Expr group) {
      normalizeGroup(epilogue, row, group * size, size);
    });
  }
  if (epilogue.hasSecondPart())
    rewrite(&RowEpilogue::inlineSecondPart);
}

} // namespace attn::cpu
