#include "lib/Backend/CPU/Product/Product.h"

#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "lib/Backend/CPU/Product/Codes/CodedWeights.h"
#include "lib/Backend/CPU/Product/Factors.h"
#include "lib/Backend/CPU/Product/LoadedWeights.h"
#include "lib/Backend/CPU/Product/StoreSums.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Emits a block of rows times a run of strips. Plan.h has the terms.
class Run {
public:
  /// Takes at most `mostStrips` strips, from `strip` on.
  Run(ProductOp op, const Simd &simd, const PanelShape &panel,
      const ProductPlan &plan, const InputBlock &input, Expr rows, Expr strip,
      Expr mostStrips);
  void emit();
  Expr countStrips() const { return ceilDiv(columns, plan.stripColumns); }

private:
  Expr findOutput(Expr strip, Expr mostStrips);
  Expr slotOf(Expr row) const {
    return select(keepsSums, row, row % panel.rows);
  }
  Expr multiplyAdd(Expr left, Expr right, Expr sum) const {
    return panel.kernel.multiplyAdd(left, right, sum);
  }
  void multiplyTiles(Expr row, int64_t height, bool readsCopy);
  void multiplyRows(Expr row, ArrayRef<int64_t> heights);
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
  /// Null for weights that are stored as floats.
  std::unique_ptr<Decoder> decoder;
  /// The block of the sum's words that is being added.
  Expr begin, end;
  /// Whether a tile's sums have to wait for another pass over the block.
  Expr keepsSums;
  /// [slot][column of the run], with a line to spare after each slot.
  Expr pitch;
  Buffer sums;
};

Run::Run(ProductOp op, const Simd &simd, const PanelShape &panel,
         const ProductPlan &plan, const InputBlock &input, Expr rows,
         Expr strip, Expr mostStrips)
    : op(op), b(rows.builder()), simd(simd), panel(panel), plan(plan),
      input(input), rows(rows), output(findOutput(strip, mostStrips)),
      weights(op, simd, panel, plan, output, input.coordinatesOf(rows.like(0))),
      keepsSums(plan.readsInPlace | (plan.depthBlocks > 1)),
      pitch(plan.runStrips * plan.stripColumns + cacheLineBits / 32) {
  Expr slots = select(keepsSums, plan.blockRows, panel.rows);
  sums = Buffer::scratch(b, b.getF32Type(), {slots, pitch});
  RunOfColumns run = {panel, plan, input, output, firstColumn};
  if (panel.codes)
    decoder = decodeCodes(weights.memory, simd, run);
  else if (op.hasLoads())
    decoder = decodeLoads(op, simd, run);
}

/// Also finds the run's columns in that output.
Expr Run::findOutput(Expr strip, Expr mostStrips) {
  Expr found = strip.like(0), first = found, width = plan.widths.front();
  for (size_t i = 1; i < plan.widths.size(); ++i) {
    Expr isReached = strip >= plan.firstStrips[i];
    found = select(isReached, i, found);
    first = select(isReached, plan.firstStrips[i], first);
    width = select(isReached, plan.widths[i], width);
  }
  firstColumn = (strip - first) * plan.stripColumns;
  columns = min(width - firstColumn, mostStrips * plan.stripColumns);
  return found;
}

/// Adds words [begin, end) to the sums of `height` rows, across the run.
void Run::multiplyTiles(Expr row, int64_t height, bool readsCopy) {
  int64_t panels = panel.countPanels(height), width = panel.columns();
  PrefetchCursor ahead =
      weights.lookAhead(row / panel.rows, ceilDiv(rows, panel.rows));
  Expr slot = slotOf(row), lastPanel = (columns - 1) / width * width;
  Exprs starts;
  for (int64_t i : llvm::seq(height))
    starts.push_back(input.startOf(row + i) + begin);

  forLoop(b, 0, columns, panels * width, {}, [&](Expr first) {
    // The last panel also fills the last tile.
    Exprs offsets = {first};
    for (int64_t i = 1; i < panels; ++i)
      offsets.push_back(min(first + i * width, lastPanel));
    auto inPanel = [&](auto access) {
      return [&, access](int64_t vector, Expr word) {
        return (weights.*access)(offsets[vector / panel.vectors], word,
                                 vector % panel.vectors);
      };
    };
    BlockProduct tile = {
        .rows = height,
        .vectors = panels * panel.vectors,
        .begin = end.like(0),
        .end = end - begin,
        .left =
            [&](int64_t i, Expr word) {
              return Place{input.words, {starts[i] + word}, input.pitch};
            },
        .right =
            inPanel(readsCopy ? &Weights::locateCopy : &Weights::locatePacked)};
    if (!readsCopy)
      tile.loadRight = inPanel(&Weights::loadPacked);
    // The CPU follows several streams faster by itself.
    if (panels == 1 && !decoder)
      tile.prefetch = [&](Expr word) {
        Expr start = ahead.first + first * ahead.columnStep;
        weights.matrix.flat.prefetch({start + word * ahead.step});
      };
    auto locateSums = [&](int64_t i, int64_t vector) {
      Expr column = offsets[vector / panel.vectors] +
                    vector % panel.vectors * panel.lanes;
      return Place{sums, {slot + i, column}, pitch};
    };
    panel.kernel.multiplyInto(tile, locateSums,
                              /*adds=*/(plan.depthBlocks > 1) & (begin > 0));
  });
}

/// Takes the lowest of `heights` that reaches the block's end, or the first.
void Run::multiplyRows(Expr row, ArrayRef<int64_t> heights) {
  int64_t height = heights.consume_front();
  auto multiply = [&] {
    if (height < panel.rows)
      return multiplyTiles(row, height, /*readsCopy=*/!panel.hasPanels);
    ifThen(
        panel.hasPanels ? plan.copiesPanels : plan.copiesPanels.like(1), {},
        [&] { multiplyTiles(row, height, /*readsCopy=*/true); },
        [&] { multiplyTiles(row, height, /*readsCopy=*/false); });
  };
  if (heights.empty())
    return multiply();
  ifThen(rows - row > heights.front(), {}, multiply,
         [&] { multiplyRows(row, heights); });
}

/// Few rows by `[n, k]`: dot products, with the sum along the lanes. The
/// columns are streams enough for the CPU to prefetch.
void Run::multiplyAlongColumns() {
  int64_t together = std::min<int64_t>(panel.lanes, 8);
  Buffer staging = Buffer::scratch(b, b.getF32Type(), {together, panel.lanes});
  auto multiply = [&](Expr offset, Expr row) {
    Exprs dots(together, floatVector(b, panel.lanes, 0));
    auto accumulate = [&](Term begin, Term end,
                          function_ref<Expr(int64_t, Expr)> load) {
      forLoop(b, begin, end, panel.lanes, {dots}, [&](Expr word) {
        Expr x = input.words.load({input.startOf(row) + word}, panel.lanes);
        for (auto [i, dot] : llvm::enumerate(dots))
          dot = multiplyAdd(x, load(i, word), dot);
      });
    };
    Expr first = firstColumn + offset, whole = weights.countWholeWords();
    accumulate(0, whole, [&](int64_t i, Expr word) {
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
void Run::multiplyAcrossColumns() {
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
                broadcast(input.words.load({input.startOf(row) + word + i}),
                          panel.lanes),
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

void Run::finish(Expr firstRow, Expr endRow) {
  for (unsigned i = 0; i < op.getOutputs().size(); ++i)
    ifThen(equal(output, i), {}, [&] {
      forLoop(b, firstRow, endRow, 1, {}, [&](Expr row) {
        storeRow(op, i, simd,
                 {input.coordinatesOf(row), firstColumn, columns, sums,
                  slotOf(row)});
      });
    });
}

void Run::emit() {
  ifThen(plan.readsInPlace, {}, [&] {
    if (decoder)
      return decoder->multiply(rows, columns, sums);
    op.getTransposeWeights() ? multiplyAlongColumns() : multiplyAcrossColumns();
  });

  // A pass takes one block of the sum down all the rows. Sums that are there
  // already need just one, to be stored.
  Expr multiplies = !plan.readsInPlace;
  Expr passes = select(multiplies, plan.depthBlocks, 1);
  forLoop(b, 0, passes, 1, {}, [&](Expr pass) {
    begin = pass * plan.blockWords;
    end = max(min(begin + plan.blockWords, plan.words), begin);
    weights.selectRun(firstColumn, columns, begin, end, decoder.get());
    forLoop(b, 0, rows, panel.rows, {}, [&](Expr row) {
      ifThen(multiplies, {}, [&] { multiplyRows(row, panel.heights); });
      // The stores drain while the next rows multiply.
      ifThen(equal(pass, passes - 1), {},
             [&] { finish(row, min(row + panel.rows, rows)); });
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
  Expr unit = firstUnit;
  auto takeRun = [&] {
    Expr block = unit / strips, strip = unit % strips;
    Expr firstRow = block % plan.rowBlocks * plan.blockRows;
    Expr rows = min(plan.rowsOfGroup - firstRow, plan.blockRows);
    Expr isNewBlock = equal(strip, 0);
    ifThen(isNewBlock | equal(unit, firstUnit), {}, [&] {
      input.selectRows(block / plan.rowBlocks * plan.rowsOfGroup + firstRow,
                       rows);
    });
    Run run(op, simd, panel, plan, input, rows, strip,
            min(endUnit - unit, plan.runStrips));
    run.emit();
    unit = unit + run.countStrips();
  };
  whileLoop(b, {unit}, [&] { return unit < endUnit; }, takeRun);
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
