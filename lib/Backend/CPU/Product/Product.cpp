#include "lib/Backend/CPU/Product/Product.h"

#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "lib/Backend/CPU/Product/Factors.h"
#include "lib/Backend/CPU/Product/StoreSums.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Emits one unit: a block of rows times a strip. Plan.h has the terms.
class Unit {
public:
  Unit(ProductOp op, const Simd &simd, const PanelShape &panel,
       const ProductPlan &plan, const InputBlock &input, Expr rows, Expr strip);
  void emit();

private:
  Expr findOutput(Expr strip);
  Expr slotOf(Expr row) const {
    return select(keepsSums, row, row % panel.rows);
  }
  Expr multiplyAdd(Expr left, Expr right, Expr sum) const {
    return panel.kernel.multiplyAdd(left, right, sum);
  }
  void multiplyTile(Expr row, int64_t height, Expr offset, Expr begin,
                    Expr end);
  void multiplyAlongColumns();
  void multiplyAcrossColumns();
  void finish(Expr firstRow, Expr endRow);

  ProductOp op;
  Builder &b;
  const Simd &simd;
  const PanelShape &panel;
  const ProductPlan &plan;
  const InputBlock &input;
  Expr rows, firstColumn, columns, output;
  Weights weights;
  /// Whether a tile's sums have to wait for another pass over the block.
  Expr keepsSums;
  /// [slot][column of the strip]
  Buffer sums;
};

Unit::Unit(ProductOp op, const Simd &simd, const PanelShape &panel,
           const ProductPlan &plan, const InputBlock &input, Expr rows,
           Expr strip)
    : op(op), b(rows.builder()), simd(simd), panel(panel), plan(plan),
      input(input), rows(rows), output(findOutput(strip)),
      weights(op, simd, panel, plan, output, input.coordinatesOf(rows.like(0))),
      keepsSums(plan.readsInPlace | (plan.depthBlocks > 1) |
                (plan.stripColumns > panel.columns())) {
  Expr slots = select(keepsSums, plan.blockRows, panel.rows);
  sums = Buffer::scratch(b, b.getF32Type(), {slots, plan.stripColumns});
}

/// Also finds the strip's columns in that output.
Expr Unit::findOutput(Expr strip) {
  Expr found = strip.like(0), first = found, width = found;
  for (auto [i, buffer] : llvm::enumerate(op.getOutputs())) {
    Expr own(b, b.createOrFold<memref::DimOp>(buffer, op.getRank() - 1));
    Expr isReached = strip >= plan.firstStrips[i];
    found = select(isReached, i, found);
    first = select(isReached, plan.firstStrips[i], first);
    width = i == 0 ? own : select(isReached, own, width);
  }
  firstColumn = (strip - first) * plan.stripColumns;
  columns = min(width - firstColumn, plan.stripColumns);
  return found;
}

/// Adds words [begin, end) to the sums of `height` rows by the selected panel,
/// which lies at `offset` in the strip.
void Unit::multiplyTile(Expr row, int64_t height, Expr offset, Expr begin,
                        Expr end) {
  PrefetchCursor ahead =
      weights.lookAhead(row / panel.rows, ceilDiv(rows, panel.rows));
  auto left = [&](int64_t i, Expr word) {
    return Place{input.words, {row + i, begin + word}, input.pitch};
  };
  auto right = [&](int64_t vector, Expr word) {
    return weights.locate(word, vector);
  };
  auto prefetch = [&](Expr word) {
    weights.matrix.flat.prefetch({ahead.first + word * ahead.step});
  };
  Expr slot = slotOf(row);
  panel.kernel.multiplyInto(
      {height, panel.vectors, end.like(0), end - begin, left, right, prefetch},
      [&](int64_t i, int64_t vector) {
        return Place{
            sums, {slot + i, offset + vector * panel.lanes}, plan.stripColumns};
      },
      /*adds=*/(plan.depthBlocks > 1) & (begin > 0));
}

/// Few rows by `[n, k]`: dot products, with the sum along the lanes.
void Unit::multiplyAlongColumns() {
  int64_t together = std::min<int64_t>(panel.lanes, 8);
  Buffer staging = Buffer::scratch(b, b.getF32Type(), {together, panel.lanes});
  auto multiply = [&](Expr offset, Expr row) {
    Exprs dots(together, floatVector(b, panel.lanes, 0));
    auto accumulate = [&](Term begin, Term end,
                          function_ref<Expr(int64_t, Expr)> load) {
      forLoop(b, begin, end, panel.lanes, {dots}, [&](Expr word) {
        Expr x = input.words.load({row, word}, panel.lanes);
        for (auto [i, dot] : llvm::enumerate(dots))
          dot = multiplyAdd(x, load(i, word), dot);
      });
    };
    Expr first = firstColumn + offset, whole = weights.countWholeWords();
    Expr share = row * whole / rows, step = ceilDiv(panel.lanes, rows);
    accumulate(0, whole, [&](int64_t i, Expr word) {
      // Each row fetches its share of the columns that come next.
      weights.prefetchAlong(first + i + together,
                            share + word / panel.lanes * step);
      return weights.loadWhole(first + i, word);
    });
    accumulate(whole, plan.words, [&](int64_t i, Expr word) {
      if (i == 0)
        forLoop(b, 0, together, 1, {}, [&](Expr each) {
          staging.store(weights.loadAlong(first + each, word), {each, 0});
        });
      return staging.load({i, 0}, panel.lanes);
    });
    sums.store(sumEach(dots), {row, offset});
  };
  forLoop(b, 0, roundUp(columns, panel.lanes), together, {}, [&](Expr offset) {
    forLoop(b, 0, rows, 1, {}, [&](Expr row) { multiply(offset, row); });
  });
}

/// Few rows by `[k, n]`: adds a few rows of the weights at a time to the sums.
void Unit::multiplyAcrossColumns() {
  auto forEachVector = [&](function_ref<void(Expr)> body) {
    forLoop(b, 0, columns, panel.lanes, {}, body);
  };
  auto forEachRow = [&](function_ref<void(Expr)> body) {
    forLoop(b, 0, rows, 1, {}, body);
  };
  forEachRow([&](Expr row) {
    forEachVector([&](Expr offset) {
      sums.store(floatVector(b, panel.lanes, 0), {row, offset});
    });
  });
  auto add = [&](const Matrix &matrix, Term begin, Term end, int64_t together) {
    forLoop(b, begin, end, together, {}, [&](Expr word) {
      forEachVector([&](Expr offset) {
        Exprs factors;
        for (int64_t i = 0; i < together; ++i)
          factors.push_back(
              weights.loadAcross(matrix, word + i, firstColumn + offset));
        forEachRow([&](Expr row) {
          Expr sum = sums.load({row, offset}, panel.lanes);
          for (auto [i, factor] : llvm::enumerate(factors))
            sum = multiplyAdd(
                broadcast(input.words.load({row, word + i}), panel.lanes),
                factor, sum);
          sums.store(sum, {row, offset});
        });
      });
    });
  };
  constexpr int64_t together = 8;
  Matrix regular = weights.matrix.assumeRegular();
  Expr fast =
      select(weights.matrix.isRegular(), plan.words / together * together, 0);
  add(regular, 0, fast, together);
  add(weights.matrix, fast, plan.words, 1);
}

void Unit::finish(Expr firstRow, Expr endRow) {
  for (unsigned i = 0; i < op.getOutputs().size(); ++i)
    ifThen(equal(output, i), {}, [&] {
      forLoop(b, firstRow, endRow, 1, {}, [&](Expr row) {
        storeRow(op, i, simd,
                 {input.coordinatesOf(row), firstColumn, columns, sums,
                  slotOf(row)});
      });
    });
}

void Unit::emit() {
  ifThen(plan.readsInPlace, {}, [&] {
    op.getTransposeWeights() ? multiplyAlongColumns() : multiplyAcrossColumns();
  });

  // A pass takes one block of one panel down all the rows. Sums that are there
  // already need just one, to be stored.
  Expr multiplies = !plan.readsInPlace;
  Expr passes = ceilDiv(columns, panel.columns()) * plan.depthBlocks;
  passes = select(multiplies, passes, 1);
  forLoop(b, 0, passes, 1, {}, [&](Expr pass) {
    Expr offset = pass / plan.depthBlocks * panel.columns();
    Expr begin = pass % plan.depthBlocks * plan.blockWords;
    Expr end = max(min(begin + plan.blockWords, plan.words), begin);
    weights.selectPanel(firstColumn + offset, begin, end);
    ifThen(multiplies, {}, [&] { weights.copyPanelUnlessPacked(); });

    forLoop(b, 0, rows, panel.rows, {}, [&](Expr row) {
      Expr endRow = min(row + panel.rows, rows);
      auto whole = [&] { multiplyTile(row, panel.rows, offset, begin, end); };
      auto tail = [&] {
        forLoop(b, row, endRow, panel.tailRows, {}, [&](Expr part) {
          multiplyTile(part, panel.tailRows, offset, begin, end);
        });
      };
      ifThen(multiplies, {}, [&] {
        ifThen(endRow - row > panel.rows - panel.tailRows, {}, whole, tail);
      });
      // The stores drain while the next tile multiplies.
      ifThen(equal(pass, passes - 1), {}, [&] { finish(row, endRow); });
    });
  });
}

void emitTasks(ProductOp op, const Simd &simd, Expr threads) {
  Builder &b = threads.builder();
  PanelShape panel(op, simd);
  ProductPlan plan(b, op, panel, threads);
  if (plan.units.asConstant() == 0)
    return;
  auto tasks =
      scf::ForallOp::create(b, ArrayRef(getAsOpFoldResult(plan.tasks.value())),
                            ValueRange(), std::nullopt);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(tasks.getBody());

  InputBlock input(b, op, simd, panel, plan);
  Expr task(b, tasks.getInductionVar(0)), strips = plan.firstStrips.back();
  Expr firstUnit = task * plan.units / plan.tasks;
  Expr endUnit = (task + 1) * plan.units / plan.tasks;
  forLoop(b, firstUnit, endUnit, 1, {}, [&](Expr unit) {
    Expr block = unit / strips, strip = unit % strips;
    Expr firstRow = block % plan.rowBlocks * plan.blockRows;
    Expr rows = min(plan.rowsOfGroup - firstRow, plan.blockRows);
    Expr isNewBlock = equal(strip, 0);
    ifThen(isNewBlock | equal(unit, firstUnit), {}, [&] {
      input.pack(block / plan.rowBlocks * plan.rowsOfGroup + firstRow, rows);
    });
    Unit(op, simd, panel, plan, input, rows, strip).emit();
  });
}

} // namespace

void emitProduct(ProductOp op, const Simd &simd, Expr threads) {
  MicroKernel kernel = PanelShape(op, simd).kernel;
  if (!kernel.usesTiles())
    return emitTasks(op, simd, threads);
  branchOnTiles(threads.builder(), simd, kernel.format.elementType(),
                [&](const Simd &given) { emitTasks(op, given, threads); });
}

} // namespace attn::cpu
