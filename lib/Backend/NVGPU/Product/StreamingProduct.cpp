// A product of few rows with computed weights, which is bound by their bytes.
//
// A block takes only 16 columns, so that every multiprocessor has several, and
// its warps share out the depth. The weights are mma.sync's left side, and go
// there from the registers in which they are computed. A sum may take its terms
// in any order, so a lane takes one run of the depth, on both sides.

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Loads/ComputedTile.h"
#include "lib/Backend/NVGPU/Product/ProductKernels.h"
#include "lib/Backend/NVGPU/Product/WriteOutput.h"

#include <bit>
#include <numeric>

using namespace mlir;

namespace attn::nvgpu {
namespace {

constexpr int tileColumns = 16, groupRows = 8;
/// The elements of a lane's run, and of the four that a warp takes in a step.
constexpr int run = 64, warpDepth = 4 * run;
/// So many registers of each run are computed, and then multiplied.
constexpr int wordsAtOnce = 16;

/// Each warp has `stages` staging areas, in which a lane has a run of two
/// columns, and one of its row if the input is computed.
struct Streams {
  explicit Streams(ProductOp op);

  int stageBytes() const { return weightBytes + inputBytes; }
  int sharedBytes() const {
    return std::max(warps * stages * stageBytes(), sums.size());
  }

  int depth, warps, stages, weightBytes = 0, inputBytes = 0;
  SumsLayout sums;
  /// For the input and each weight.
  SmallVector<std::optional<ComputedTile>, 0> factors;
};

Streams::Streams(ProductOp op)
    : depth(static_cast<int>(op.getDepth().staticSize())) {
  constexpr int mostWarps = 8, roomForRun = 80;
  int steps = llvm::divideCeilSigned(depth, warpDepth);
  warps = std::min<int>(std::bit_ceil<unsigned>(steps), mostWarps);
  sums = {op.getLoad(0) ? groupRows : 4 * groupRows, tileColumns, warps,
          static_cast<int>(op.getRank())};
  for (unsigned operand : llvm::seq(op.countMatrices())) {
    std::optional<ComputedTile> &factor = factors.emplace_back();
    if (!op.getLoad(operand))
      continue;
    unsigned last = shapeOf(op->getOperand(operand)).size() - 1;
    int runs = operand > 0 ? 2 * warpSize : warpSize;
    factor.emplace(
        LoadPlan(op, operand, {runs, run, last, 0}, 2 * runs * roomForRun),
        warpSize);
    int &bytes = operand > 0 ? weightBytes : inputBytes;
    bytes = std::max(bytes, factor->plan.stagingBytes);
  }
  // The least shared memory that a chip has.
  constexpr int budget = 96 << 10;
  while (warps * stageBytes() > budget)
    sums.slices = warps /= 2;
  stages = steps > warps && 2 * warps * stageBytes() <= budget ? 2 : 1;
}

/// One warp's part of a task of one output.
class WarpStream {
public:
  WarpStream(ProductOp op, const Streams &streams, const ProductTask &task,
             unsigned output, Expr warp);

  /// Adds to a block of sums for each group of rows, transposed.
  void emit(MutableArrayRef<Exprs> sums);

private:
  struct Held {
    Carried carried() { return {weights, input}; }
    ComputedTile::Held weights, input;
  };

  /// Where the lane's run starts. It may lie past the depth.
  Expr startOf(Expr step) const { return step * warpDepth + lane % 4 * run; }
  Exprs locateRun(unsigned operand, Expr step, Expr row) const;
  auto locate(unsigned operand, Expr step) const {
    return std::bind_front(&WarpStream::locateRun, this, operand, step);
  }
  Expr stagingOf(Expr step) const {
    Expr stage = step / streams.warps % streams.stages;
    return (stage + warp * streams.stages) * streams.stageBytes();
  }
  void request(Expr step, Held &held);
  Expr isInside(Expr step, int column) const;
  Exprs computeWords(RowCode &code, Expr step, int firstWord) const;
  Exprs loadWords(Expr row, Expr step, int firstWord) const;
  void multiply(MutableArrayRef<Exprs> sums, Expr step, const Held &held);

  Builder &b;
  mutable ProductOp op;
  const Streams &streams;
  const ProductTask &task;
  unsigned output;
  Type type;
  int inWord, steps;
  Expr warp, lane;
  const ComputedTile &weights;
  const std::optional<ComputedTile> &input;
  /// For each group, the lane's row of a stored input.
  Exprs rows;
};

} // namespace

WarpStream::WarpStream(ProductOp op, const Streams &streams,
                       const ProductTask &task, unsigned output, Expr warp)
    : b(warp.builder()), op(op), streams(streams), task(task), output(output),
      type(getElementTypeOrSelf(op.getInput())), inWord(type.isF32() ? 1 : 2),
      steps(llvm::divideCeilSigned(streams.depth, warpDepth)), warp(warp),
      lane(threadIndex(b) % warpSize), weights(*streams.factors[1 + output]),
      input(streams.factors.front()) {
  for (int top = 0; !input && top < streams.sums.rows; top += groupRows)
    rows.push_back(
        elementPointer(Strided(b, op.getInput()),
                       task.pointInInput(op, lane / 4 + top, lane.like(0))));
}

/// `row` numbers the runs of a staging area: first one for each lane.
Exprs WarpStream::locateRun(unsigned operand, Expr step, Expr row) const {
  Expr start = startOf(step);
  if (streams.depth % warpDepth != 0)
    start = select(start < streams.depth, start, 0);
  if (operand == 0)
    return task.pointInInput(op, lane / 4, start);
  Expr position = lane / 4 * 2;
  position =
      task.firstColumn + min(position + row / warpSize, task.columns - 1);
  return task.pointInWeights(op, output, pairColumns(op, output, position),
                             start);
}

void WarpStream::request(Expr step, Held &held) {
  ifThen(step < steps, held, [&] {
    weights.request(stagingOf(step), locate(1 + output, step), held.weights);
    if (input)
      input->request(stagingOf(step) + streams.weightBytes, locate(0, step),
                     held.input);
  });
  commitCopies(b);
}

/// Whether the chunk around a column of the lane's run is within the depth.
Expr WarpStream::isInside(Expr step, int column) const {
  if (streams.depth % warpDepth == 0)
    return constant(b, b.getI1Type(), 1);
  int unit = std::gcd(streams.depth, run);
  return startOf(step) < streams.depth - column / unit * unit;
}

Exprs WarpStream::computeWords(RowCode &code, Expr step, int firstWord) const {
  Exprs words;
  for (int word = firstWord; word < firstWord + wordsAtOnce; ++word) {
    int column = word * inWord;
    Expr first = code.elementAt(column);
    Expr bits = type.isF32()
                    ? bitcast(first, lane.type())
                    : packPair(first, code.elementAt(column + 1), type);
    words.push_back(select(isInside(step, column), bits, 0));
  }
  return words;
}

Exprs WarpStream::loadWords(Expr row, Expr step, int firstWord) const {
  Exprs words;
  for (int word = firstWord; word < firstWord + wordsAtOnce; word += 4) {
    Exprs chunk(4, lane.like(0));
    ifThen(isInside(step, word * inWord), chunk, [&] {
      Expr start = advance(row, startOf(step) * (4 / inWord));
      llvm::copy(load(advance(start, 4 * word), lane.type(), 4), chunk.begin());
    });
    words.append(chunk);
  }
  return words;
}

void WarpStream::multiply(MutableArrayRef<Exprs> sums, Expr step,
                          const Held &held) {
  SmallVector<RowCode, 0> codes;
  for (int side : {0, 1})
    codes.push_back(weights.getRow(stagingOf(step), locate(1 + output, step),
                                   held.weights, side));
  if (input)
    codes.push_back(input->getRow(stagingOf(step) + streams.weightBytes,
                                  locate(0, step), held.input, 0));

  WarpProducts products(lane, /*tf32=*/false);
  for (int first = 0; first * inWord < std::min(run, streams.depth);
       first += wordsAtOnce) {
    Exprs upper = computeWords(codes[0], step, first);
    Exprs lower = computeWords(codes[1], step, first);
    std::function<void(size_t)> addFrom = [&](size_t group) {
      Exprs words = input ? computeWords(codes[2], step, first)
                          : loadWords(rows[group], step, first);
      for (int i = 0; i < wordsAtOnce; i += 2)
        products.addBlock(type, sums[group],
                          {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                          {words[i], words[i + 1]});
      if (group + 1 < sums.size())
        ifThen(task.rows > (group + 1) * groupRows, sums,
               [&] { addFrom(group + 1); });
    };
    addFrom(0);
  }
}

void WarpStream::emit(MutableArrayRef<Exprs> sums) {
  Held next = {weights.holdNothing(b),
               input ? input->holdNothing(b) : ComputedTile::Held()};
  // The first round only asks for bytes, so that the code for that is there
  // once.
  int ahead = (streams.stages - 1) * streams.warps;
  forLoop(b, warp, steps + ahead, streams.warps, {sums, next}, [&](Expr step) {
    Held held = next;
    request(step, next);
    ifThen(step >= ahead, sums, [&] {
      waitForCopies(b, streams.stages - 1);
      syncWarp(b);
      multiply(sums, step - ahead, ahead ? held : next);
      syncWarp(b);
    });
  });
}

bool suitsStreaming(ProductOp op) {
  int64_t depth = op.getDepth().staticSize();
  return op.getTransposeWeights() && depth > 0 && depth % 8 == 0 &&
         llvm::all_of(llvm::seq<unsigned>(op.getOutputs().size()),
                      [&](unsigned output) {
                        return op.getLoad(1 + output) &&
                               op.getHeadWidth(output) % 2 == 0;
                      });
}

void launchStreamingProduct(KernelBuilder &kernel, ProductOp op) {
  Builder &b = kernel.b;
  Streams streams(op);
  const SumsLayout &layout = streams.sums;
  ProductRows rows(b, op);
  ProductGrid grid(op, rows, indexConstant(b, layout.rows),
                   SmallVector<int>(op.getOutputs().size(), tileColumns));
  int threads = streams.warps * warpSize;
  // One block computes while another waits for its bytes.
  kernel.residents = 2;
  kernel.beginLaunch(grid.tasks(), threads, streams.sharedBytes());
  ProductTask task = grid.locate(blockIndex(b));
  Expr thread = threadIndex(b), warp = uniform(thread / warpSize);

  SmallVector<Exprs, 4> sums(layout.rows / groupRows,
                             Exprs(4, f32Constant(b, 0)));
  task.forOwnOutput(sums, [&](unsigned output) {
    WarpStream(op, streams, task, output, warp).emit(sums);
  });

  syncBlock(b);
  Position<Expr> origin = FragmentLayout::originOf(thread % warpSize);
  Expr top = warp * layout.rows + origin.column;
  for (auto [group, block] : llvm::enumerate(sums))
    for (int row : {0, 1})
      store(sharedPointer(
                layout.sumAt(top + (group * groupRows + row), origin.row * 2)),
            {block[row], block[2 + row]});
  ifThen(thread < layout.rows, {}, [&] {
    RowPlace::inOutput(op, task, thread)
        .store(sharedPointer(layout.placeOf(thread)));
  });
  syncBlock(b);
  OutputWriter{op, task, layout, thread.like(0), /*arePaired=*/true}.write(
      thread, threads);
}

} // namespace attn::nvgpu
