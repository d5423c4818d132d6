// Writes an attn.require for each constraint on sizes that types leave open,
// and then the checks of data.

#include "attn/Passes.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Checks/CheckData.h"
#include "lib/Checks/Hazards.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#include <fmt/format.h>

namespace attn {
#define GEN_PASS_DEF_CHECKSHAPESPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Names the dimension of an argument that a size comes from, if there is one.
static std::string describe(Extent extent) {
  while (std::optional<Extent> source = findSource(extent))
    extent = *source;
  return fmt::format("dimension {} of {}", extent.dimension,
                     describe(extent.tensor));
}

namespace {

/// Emits the checks of one op in front of it.
class Checker {
public:
  explicit Checker(Operation *op) : op(op), b(op->getLoc(), op) {}
  void run();

private:
  void check(MatmulOp matmul);
  void check(MaskOp mask);
  void check(SoftmaxOp softmax);
  void check(MergeOp merge);
  void check(PagedOp paged);
  void check(AttentionOp attention);
  void checkGamma(Value gamma, Value matrices);
  void check(DecayOp decay) { checkGamma(decay.getGamma(), decay.getInput()); }
  void check(ReadStateOp read);
  void check(UpdateStateOp update);
  void check(GroupNormOp norm);
  void check(linalg::LinalgOp linalg);
  void check(tensor::ExtractOp extract);
  void check(tensor::ExtractSliceOp slice);
  void check(tensor::ExpandShapeOp expand);
  void check(tensor::InsertSliceOp slice);
  void check(tensor::CollapseShapeOp collapse);
  void check(tensor::ConcatOp concat);
  void check(tensor::PadOp pad);
  void check(scf::ForOp loop);
  void check(LinearOp linear);
  void check(SplitHeadsOp split);
  void check(ConcatHeadsOp concat);
  void check(RopeOp rope);
  void check(AppendOp append);

  void require(Expr condition, const Twine &message, ArrayRef<Expr> values);
  void requireEqual(Extent lhs, Extent rhs);
  void requireDivides(Extent part, Extent whole);
  void requireBroadcast(Value from, Value to, int64_t skipped);
  void requireLeads(Value from, Value to, int64_t count);
  void requireSameSizes(Value lhs, Value rhs);
  void requirePages(Extent pages, Value table, Expr tokens);
  void requireElements(Extent table, Expr unused);
  void requireDeclared(int64_t dimension, Expr size);
  void requireAllDeclared(ArrayRef<Expr> sizes);
  void requireSize(Expr size);
  void requireSliceFits(OffsetSizeAndStrideOpInterface slice, Value whole);
  Expr isEmpty(Value tensor);
  Expr valueOf(OpFoldResult number) {
    return {b, getValueOrCreateConstantIndexOp(b, b.getLoc(), number)};
  }

  Operation *op;
  Builder b;
};

} // namespace

void Checker::require(Expr condition, const Twine &message,
                      ArrayRef<Expr> values) {
  RequireOp::create(b, condition,
                    (op->getName().getStringRef() + ": " + message).str(),
                    unwrap(values));
}

void Checker::requireEqual(Extent lhs, Extent rhs) {
  Exprs sizes = {sizeOf(b, lhs), sizeOf(b, rhs)};
  require(equal(sizes[0], sizes[1]),
          describe(lhs) + " is {}, but " + describe(rhs) + " is {}", sizes);
}

void Checker::requireDivides(Extent part, Extent whole) {
  Exprs sizes = {sizeOf(b, part), sizeOf(b, whole)};
  Expr quotient = sizes[1] / max(sizes[0], 1);
  require(equal(quotient * sizes[0], sizes[1]),
          describe(part) + " is {}, which does not divide " + describe(whole) +
              ", which is {}",
          sizes);
}

/// `from` lines up with `to` without its last `skipped` dimensions.
void Checker::requireBroadcast(Value from, Value to, int64_t skipped) {
  for (int64_t i = -cast<ShapedType>(from.getType()).getRank(); i < 0; ++i)
    if (Extent(from, i).staticSize() != 1)
      requireEqual({from, i}, {to, i - skipped});
}

/// Compares as many leading dimensions as `lhs` has.
void Checker::requireSameSizes(Value lhs, Value rhs) {
  for (int64_t i : llvm::seq(cast<ShapedType>(lhs.getType()).getRank()))
    requireEqual({lhs, i}, {rhs, i});
}

/// A clamped index needs an element to be clamped to.
void Checker::requireElements(Extent table, Expr unused) {
  require(unused | (sizeOf(b, table) > 0),
          describe(table) + " is 0, so there is no element to read", {});
}

void Checker::requirePages(Extent pages, Value table, Expr tokens) {
  requireElements(pages, isEmpty(table));
  require(tokens <= kMaxSize, "{} tokens are more than a sequence can have",
          tokens);
}

/// A result type may be more precise than the operands'.
void Checker::requireDeclared(int64_t dimension, Expr size) {
  int64_t declared = Extent(op->getResult(0), dimension).staticSize();
  if (ShapedType::isStatic(declared))
    require(equal(size, declared),
            fmt::format("dimension {} of the result is declared as {}, but is "
                        "{{}}",
                        dimension, declared),
            size);
}

static Expr isWithin(Expr value, Term lowest, Term highest) {
  Expr isHighEnough = value >= lowest;
  return isHighEnough & (value <= highest);
}

/// A number that is to be a size. One that is another tensor's already is.
void Checker::requireSize(Expr size) {
  if (!size.value().getDefiningOp<tensor::DimOp>())
    require(isWithin(size, 0, kMaxSize),
            fmt::format("{{}} is not a size from 0 to {}", kMaxSize), size);
}

Expr Checker::isEmpty(Value tensor) {
  Expr empty = constant(b, b.getI1Type(), 0);
  for (Expr size : sizesOf(b, tensor))
    empty = empty | equal(size, 0);
  return empty;
}

void Checker::check(MatmulOp matmul) {
  for (auto [lhs, rhs] : matmul.getEqualExtents())
    requireEqual(lhs, rhs);
  if (matmul.getGrouped())
    requireDivides({matmul.getRhs(), -3}, {matmul.getLhs(), -3});
  for (int64_t i : llvm::seq(matmul.getType().getRank()))
    requireDeclared(i, sizeOf(b, matmul.getSourceOf(i)));
}

void Checker::check(MaskOp mask) {
  if (!mask.isCausal())
    requireBroadcast(mask.getRule(), mask.getInput(), 0);
}

void Checker::check(SoftmaxOp softmax) {
  if (softmax.getSink())
    requireBroadcast(softmax.getSink(), softmax.getInput(), 2);
}

void Checker::check(MergeOp merge) {
  requireSameSizes(merge.getLhs(), merge.getRhs());
  requireSameSizes(merge.getLhsLse(), merge.getLhs());
  requireSameSizes(merge.getRhsLse(), merge.getLhs());
}

void Checker::check(PagedOp paged) {
  Exprs cache = sizesOf(b, paged.getCache());
  Exprs table = sizesOf(b, paged.getTable());
  Expr tokens = table[1] * cache[2];
  requirePages({paged.getCache(), 0}, paged.getTable(), tokens);
  for (auto [i, size] :
       llvm::enumerate(Exprs{table[0], cache[1], tokens, cache[3]}))
    requireDeclared(i, size);
}

void Checker::check(AttentionOp attention) {
  using Layout = std::optional<ArrayRef<int64_t>>;
  auto view = [](Value operand, Layout layout) {
    SmallVector<Extent> extents;
    for (int64_t i : llvm::seq(cast<ShapedType>(operand.getType()).getRank()))
      extents.emplace_back(operand, layout ? (*layout)[i] : i);
    return extents;
  };
  Value output = attention.getOutputs()[0];
  auto q = view(attention.getQuery(), attention.getQueryLayout());
  auto k = view(attention.getKey(), attention.getKeyLayout());
  auto v = view(attention.getValue(), attention.getValueLayout());
  auto o = view(output, attention.getOutputLayout());
  requireEqual(q.back(), k.back());
  requireEqual(k.end()[-2], v.end()[-2]);
  requireEqual(q.end()[-2], o.end()[-2]);
  requireEqual(v.back(), o.back());
  if (Value table = attention.getPageTable()) {
    Expr tokens = sizeOf(b, {table, 1});
    tokens = tokens * sizeOf(b, k[2]);
    requirePages(k[0], table, tokens);
    requirePages(v[0], table, tokens);
    requireEqual({table, 0}, o[0]);
    k[0] = v[0] = o[0];
  }
  for (ArrayRef<Extent> operand : {q, k, v})
    for (auto [part, whole] :
         llvm::zip(operand.drop_back(2), ArrayRef(o).take_back(operand.size())))
      requireDivides(part, whole);
  for (Value logSumExp : attention.getOutputs().drop_front())
    for (auto [i, row] : llvm::enumerate(ArrayRef(o).drop_back()))
      requireEqual(Extent(logSumExp, i), row);

  Expr noKeys = equal(sizeOf(b, k.end()[-2]), 0);
  Expr unused = noKeys | isEmpty(output);
  for (Value capture : attention.getCaptures())
    if (isa<ShapedType>(capture.getType()))
      for (Extent extent : view(capture, std::nullopt))
        requireElements(extent, unused);
}

/// The elements of a tensor are among the checks of data.
void Checker::checkGamma(Value gamma, Value matrices) {
  if (isa<TensorType>(gamma.getType()))
    return requireBroadcast(gamma, matrices, 2);
  Hazard hazard = attn::checkGamma(op, gamma, {b, gamma});
  hazard.require(b, !hazard.isBad, hazard.values);
}

void Checker::check(ReadStateOp read) {
  Value query = read.getQuery(), state = read.getState();
  int64_t rank = read.getType().getRank();
  checkGamma(read.getGamma(), query);
  requireEqual({query, -1}, {state, -2});
  for (int64_t i : llvm::seq(rank)) {
    if (i < rank - 2)
      requireEqual({query, i}, {state, i});
    requireDeclared(i, sizeOf(b, {i < rank - 1 ? query : state, i}));
  }
}

void Checker::check(UpdateStateOp update) {
  Value key = update.getKey(), value = update.getValue();
  int64_t rank = update.getType().getRank();
  checkGamma(update.getGamma(), key);
  for (int64_t i : llvm::seq(rank)) {
    if (i < rank - 1)
      requireEqual({key, i}, {value, i});
    Extent source(i < rank - 1 ? key : value, i < rank - 2 ? i : -1);
    requireDeclared(i, sizeOf(b, source));
    if (update.getState())
      requireEqual(source, {update.getState(), i});
  }
}

void Checker::check(GroupNormOp norm) {
  Extent channels(norm.getInput(), norm.getAxes().front());
  Exprs sizes = {sizeOf(b, channels), indexConstant(b, norm.getGroups())};
  require(equal(sizes[0] % sizes[1], 0),
          describe(channels) + " is {}, which {} groups do not divide", sizes);
  for (Value operand : op->getOperands().drop_front())
    requireBroadcast(operand, norm.getInput(), 0);
}

void Checker::check(linalg::LinalgOp linalg) {
  SmallVector<std::optional<Extent>> loops(linalg.getNumLoops());
  SmallVector<std::pair<Extent, AffineExpr>> computed;
  for (OpOperand &operand : op->getOpOperands())
    for (auto [i, index] : llvm::enumerate(
             linalg.getMatchingIndexingMap(&operand).getResults())) {
      Extent extent(operand.get(), i);
      auto loop = dyn_cast<AffineDimExpr>(index);
      if (!loop)
        computed.push_back({extent, index});
      else if (loops[loop.getPosition()])
        requireEqual(*loops[loop.getPosition()], extent);
      else
        loops[loop.getPosition()] = extent;
    }

  // As upstream's verifier does, look at the last point of the loops.
  SmallVector<Value> last;
  Expr unused = constant(b, b.getI1Type(), 0);
  for (std::optional<Extent> loop : loops) {
    last.push_back(sizeOf(b, *loop) - 1);
    unused = unused | (Expr(b, last.back()) < 0);
  }
  for (auto [extent, index] : computed) {
    Expr size = sizeOf(b, extent);
    Expr at(b, affine::expandAffineExpr(b, b.getLoc(), index, last, {}));
    require(unused | equal(clamp(at, 0, size), min(at, size - 1)),
            describe(extent) + " is {}, but is indexed at {}", {size, at});
  }
}

void Checker::check(tensor::ExtractOp extract) {
  Expr unused = constant(b, b.getI1Type(), 0);
  Operation *parent = op->getParentOp();
  while (isa<scf::IfOp, scf::ForOp>(parent))
    parent = parent->getParentOp();
  if (isa<linalg::LinalgOp, tensor::GenerateOp>(parent)) {
    b.setInsertionPoint(parent);
    unused = isEmpty(parent->getResult(0));
  }
  for (int64_t i : llvm::seq(extract.getTensor().getType().getRank()))
    requireElements({extract.getTensor(), i}, unused);
}

void Checker::requireSliceFits(OffsetSizeAndStrideOpInterface slice,
                               Value whole) {
  for (auto [i, range] :
       llvm::enumerate(getOrCreateRanges(slice, b, b.getLoc()))) {
    Extent extent(whole, i);
    Expr size = sizeOf(b, extent), step = valueOf(range.stride);
    Expr first = valueOf(range.offset), count = valueOf(range.size);
    Expr last = (count - 1) * step + first;
    // Small factors, so that `last` has not wrapped around.
    Expr fits = isWithin(count, 1, kMaxSize);
    fits = fits & isWithin(step, -kMaxSize, kMaxSize);
    for (Expr end : {first, last})
      fits = fits & isWithin(end, 0, size - 1);
    require(fits | equal(count, 0),
            describe(extent) + " is {}, but the slice takes {} from {} on",
            {size, count, first});
  }
}

void Checker::check(tensor::ExtractSliceOp slice) {
  requireSliceFits(slice, slice.getSource());
}

void Checker::check(tensor::InsertSliceOp slice) {
  requireSliceFits(slice, slice.getDest());
  llvm::SmallBitVector dropped = slice.getDroppedDims();
  int64_t next = 0;
  for (auto [i, count] : llvm::enumerate(slice.getMixedSizes())) {
    if (dropped[i])
      continue;
    Extent extent(slice.getSource(), next++);
    Exprs sizes = {sizeOf(b, extent), valueOf(count)};
    require(equal(sizes[0], sizes[1]),
            describe(extent) + " is {}, but the slice takes {}", sizes);
  }
}

void Checker::check(tensor::ExpandShapeOp expand) {
  SmallVector<OpFoldResult> sizes = expand.getMixedOutputShape();
  for (auto [i, group] : llvm::enumerate(expand.getReassociationIndices())) {
    Extent extent(expand.getSrc(), i);
    Expr size = sizeOf(b, extent), product = indexConstant(b, 1);
    for (int64_t part : group) {
      requireSize(valueOf(sizes[part]));
      // Saturates, so that no product wraps around to the right size.
      product = min(product, kMaxSize + 1);
      product = product * valueOf(sizes[part]);
    }
    require(equal(size, product),
            describe(extent) + " is {}, but is split into {} elements",
            {size, product});
  }
}

void Checker::check(tensor::CollapseShapeOp collapse) {
  Exprs sizes = sizesOf(b, collapse.getSrc());
  for (const ReassociationIndices &group : collapse.getReassociationIndices()) {
    if (group.size() == 1)
      continue;
    Expr product = indexConstant(b, 1);
    for (int64_t part : group)
      product = min(product, kMaxSize + 1) * sizes[part];
    requireSize(product);
  }
}

void Checker::check(tensor::ConcatOp concat) {
  Value first = concat.getInputs()[0];
  for (int64_t i : llvm::seq(concat.getRank())) {
    Expr size = sizeOf(b, {first, i});
    for (Value input : concat.getInputs().drop_front()) {
      if (std::cmp_not_equal(i, concat.getDim()))
        requireEqual({first, i}, {input, i});
      else
        requireSize(size = size + sizeOf(b, {input, i}));
    }
    requireDeclared(i, size);
  }
}

void Checker::check(tensor::PadOp pad) {
  for (auto [i, low, high] :
       llvm::enumerate(pad.getMixedLowPad(), pad.getMixedHighPad())) {
    Expr size = sizeOf(b, Extent(pad.getSource(), i));
    for (Expr padding : {valueOf(low), valueOf(high)}) {
      requireSize(padding);
      size = size + padding;
    }
    requireSize(size);
    requireDeclared(i, size);
  }
}

/// A tensor that a kernel's loop carries has one buffer for all steps.
void Checker::check(scf::ForOp loop) {
  b.setInsertionPoint(loop.getBody()->getTerminator());
  for (auto [first, next] :
       llvm::zip_equal(loop.getInitArgs(), loop.getYieldedValues()))
    if (isa<RankedTensorType>(first.getType()))
      requireSameSizes(next, first);
}

/// The first `count` dimensions of `from` broadcast to those of `to`.
void Checker::requireLeads(Value from, Value to, int64_t count) {
  for (int64_t i : llvm::seq(count))
    if (Extent(from, i).staticSize() != 1)
      requireEqual({from, i}, {to, i});
}

void Checker::requireAllDeclared(ArrayRef<Expr> sizes) {
  for (auto [i, size] : llvm::enumerate(sizes))
    requireDeclared(i, size);
}

void Checker::check(LinearOp linear) {
  requireEqual({linear.getInput(), -1}, linear.getInputWidth());
  if (linear.getBias())
    requireEqual({linear.getBias(), 0}, linear.getOutputWidth());
  Exprs sizes = sizesOf(b, linear.getInput());
  sizes.back() = sizeOf(b, linear.getOutputWidth());
  requireAllDeclared(sizes);
}

void Checker::check(SplitHeadsOp split) {
  Exprs sizes = sizesOf(b, split.getInput());
  Expr width = sizes.back(),
       heads = indexConstant(b, split.getHeadsAttr().getInt());
  require(equal(width % heads, 0),
          describe({split.getInput(), -1}) +
              " is {}, which {} heads do not divide",
          {width, heads});
  sizes.back() = width / heads;
  sizes.insert(sizes.end() - 2, heads);
  requireAllDeclared(sizes);
}

void Checker::check(ConcatHeadsOp concat) {
  Exprs sizes = sizesOf(b, concat.getInput());
  sizes.back() = sizes.back() * sizes.end()[-3];
  sizes.erase(sizes.end() - 3);
  requireSize(sizes.back());
  requireAllDeclared(sizes);
}

void Checker::check(RopeOp rope) {
  Extent channels(rope.getInput(), -1);
  Exprs sizes = {sizeOf(b, channels), indexConstant(b, rope.getRotatedWidth())};
  require(sizes[0] >= sizes[1],
          describe(channels) + " is {}, but {} channels are rotated", sizes);
  if (Value frequencies = rope.getFrequencies()) {
    sizes = {sizeOf(b, {frequencies, 0}), sizes[1] / 2};
    require(equal(sizes[0], sizes[1]),
            describe({frequencies, 0}) + " is {}, but {} pairs are rotated",
            sizes);
  }
  if (Value positions = rope.getPositions();
      positions && !positions.getType().isIndex()) {
    Extent tokens(positions, -1);
    requireLeads(positions, rope.getInput(), tokens.dimension);
    requireEqual(tokens, {rope.getInput(), -2});
  }
}

void Checker::check(AppendOp append) {
  Value rows = append.getRows(), cache = append.getCache();
  Extent capacity(cache, -2);
  for (int64_t i : llvm::seq(append.getType().getRank()))
    if (i != capacity.dimension)
      requireEqual({rows, i}, {cache, i});
  Value positions = append.getPositions();
  Expr first = indexConstant(b, 0);
  if (auto type = dyn_cast<ShapedType>(positions.getType()))
    requireLeads(positions, cache, type.getRank());
  else
    first = {b, positions};
  Exprs sizes = {sizeOf(b, capacity), sizeOf(b, {rows, -2}), first};
  require(isWithin(first, 0, sizes[0] - sizes[1]),
          describe(capacity) +
              " is {}, which has no room for {} rows from {} on",
          sizes);
}

void Checker::run() {
  TypeSwitch<Operation *>(op)
      .Case<MatmulOp, MaskOp, SoftmaxOp, MergeOp, PagedOp, AttentionOp,
            linalg::LinalgOp, tensor::ExtractOp, tensor::ExtractSliceOp,
            tensor::InsertSliceOp, tensor::ExpandShapeOp,
            tensor::CollapseShapeOp, tensor::ConcatOp, tensor::PadOp>(
          [&](auto typed) { check(typed); })
      .Case<DecayOp, ReadStateOp, UpdateStateOp, GroupNormOp>(
          [&](auto typed) { check(typed); })
      .Case<LogSumExpOp, tensor::CastOp>([&](auto) {
        auto result = dyn_cast<RankedTensorType>(op->getResult(0).getType());
        if (result && isa<RankedTensorType>(op->getOperand(0).getType()))
          for (int64_t i : llvm::seq(result.getRank()))
            requireDeclared(i, sizeOf(b, {op->getOperand(0), i}));
      })
      .Case<tensor::EmptyOp, tensor::GenerateOp, tensor::SplatOp>([&](auto) {
        // A splat's value comes before its sizes.
        for (Value size :
             op->getOperands().drop_front(isa<tensor::SplatOp>(op)))
          requireSize({b, size});
      })
      .Case<LinearOp, SplitHeadsOp, ConcatHeadsOp, RopeOp, AppendOp>(
          [&](auto typed) { check(typed); })
      .Case([&](scf::ForOp loop) { check(loop); })
      .Case([&](linalg::SoftmaxOp softmax) {
        requireSameSizes(softmax.getInput(), softmax.getOutput());
      })
      .Default([&](Operation *) {
        if (isElementwiseOnTensors(op))
          for (Value operand : op->getOperands().drop_back())
            if (isa<TensorType>(operand.getType()))
              requireSameSizes(operand, op->getOperands().back());
      });
}

namespace {

struct CheckShapesPass : impl::CheckShapesPassBase<CheckShapesPass> {
  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    Scope scope(getOperation());
    llvm::for_each(scope.getOps(), keepWrapping);
    for (Operation *op : scope.getOps())
      if (!isInCheckRegion(op))
        Checker(op).run();
    resolveSizes(scope);
    checkData(scope, target->gpu != nullptr);
    checkAppends(scope);
    resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
