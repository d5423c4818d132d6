#include "lib/Tiling/ProductBounds.h"

#include "dialect/Loads.h"
#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Emit/LoadCode.h"
#include "lib/Tiling/StoreRows.h"

using namespace mlir;

namespace attn {

/// The longest key is found in two steps, so that no GPU thread loops for long.
static constexpr int64_t kKeysInRun = 256;
/// A score 104 below another has no weight in f32, a shift may be 45 too high,
/// and the scores were rounded.
static constexpr double kMargin = 160, kRounding = 0.02;

static Expr sumSquares(AttentionOp op, unsigned operand, Value matrix,
                       Exprs row) {
  Builder &b = row.front().builder();
  Expr sum = f32Constant(b, 0);
  row.emplace_back();
  forLoop(b, 0, sizeOf(b, {matrix, kColumns}), 1, sum, [&](Expr column) {
    row.back() = column;
    Expr element = op.getLoad(operand) ? loadElement(op, operand, row)
                                       : load(matrix, row).toF32();
    // In any order, so that the loop vectorises.
    sum = {b, arith::AddFOp::create(b, sum, element * element,
                                    arith::FastMathFlags::reassoc)};
  });
  return sum;
}

/// The greatest of `buffer[row…, begin to end]`, and at least 0.
static Expr findGreatest(Value buffer, Exprs row, Term begin, Expr end) {
  Expr greatest = f32Constant(end.builder(), 0);
  forLoop(end.builder(), begin, end, 1, greatest, [&](Expr position) {
    row.back() = position;
    greatest = max(greatest, load(buffer, row));
  });
  return greatest;
}

Expr isLow(Expr highest, Ceiling hidden) {
  return !(highest >= (1 - kRounding) * hidden.constant + kMargin);
}

/// Subtracts a multiple of ‖q‖ · max ‖k‖.
void allowForProducts(AttentionOp op, const Buffers &buffers, Ceiling hidden,
                      Value rows) {
  if (hidden.slope <= 0)
    return;
  double factor =
      (1 + kRounding) * hidden.slope * op.getScale().convertToDouble();
  Builder &b = buffers.keys.builder();
  Exprs sizes = sizesOf(b, buffers.key);
  sizes.pop_back();
  auto getKey = [&] {
    return llvm::map_to_vector<4>(llvm::seq<int64_t>(std::ssize(sizes)),
                                  [&](int64_t i) { return loopIndex(b, i); });
  };
  Value squares = tabulate(
      sizes, [&] { return sumSquares(op, kKey, buffers.key, getKey()); });
  Expr runs = sizes.back() = ceilDiv(buffers.keys, kKeysInRun);
  Value longest = tabulate(sizes, [&] {
    Exprs run = getPoint(b, squares);
    Expr first = run.back() * kKeysInRun;
    return findGreatest(squares, run, first,
                        min(first + kKeysInRun, buffers.keys));
  });

  mapTensors(b, {}, whole(rows), [&](ArrayRef<Expr> x) {
    auto rowIn = [&](Value operand) {
      size_t rank = loopsOf(operand).size() - 1;
      Exprs row(ArrayRef(getPoint(b, rows)).take_back(rank));
      // Batch dimensions broadcast and group.
      for (size_t i = 0; i + 1 < rank; ++i)
        row[i] = row[i] * sizeOf(b, {operand, static_cast<int64_t>(i)}) /
                 ArrayRef(buffers.rows).take_back(rank)[i];
      return row;
    };
    Expr ofQuery = sumSquares(op, kQuery, buffers.query, rowIn(buffers.query));
    Expr both = ofQuery * findGreatest(longest, rowIn(buffers.key), 0, runs);
    return x[0] - sqrt(both) * factor;
  });
}

} // namespace attn
