// The rule of every structured op. Each value that the body reads gets a
// linalg.generic over the same loops, which runs the body and its reverse, and
// sums over the loops that the value does not run along.

#include "dialect/Shapes.h"
#include "lib/Gradient/Rules/LoopNest.h"
#include "lib/Gradient/Rules/Reduction.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Gradient/ScalarAdjoints.h"
#include "lib/Sizes/Views.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace attn {
namespace {

/// A scalar of the body, and the tensor or the outer scalar that it is from.
struct Read {
  Value element, source;
  /// Null for a tensor.extract, and for a scalar that is no operand.
  AffineMap map;
};

/// Where the elements of a read lie in its source.
struct Placement {
  /// The loop along each dimension. Those past the op's own are new.
  Loops loops;
  /// For a new loop, the position that the read has along it.
  SmallVector<std::pair<int64_t, Expr>> keys;
};

/// A cotangent of one result, and the value of the body that it belongs to.
struct Seed {
  Value cotangent, yielded;
  AffineMap map;
};

} // namespace

static Placement place(Builder &b, LoopNest &nest, const Read &read) {
  Exprs indices;
  if (read.map) {
    SmallVector<Value> point;
    for (int64_t loop : llvm::seq(std::ssize(nest.sizes)))
      point.push_back(nest.index(loop));
    indices = wrap(b, *affine::expandAffineMap(b, b.getLoc(), read.map, point));
  } else if (read.element != read.source) {
    for (Value at :
         read.element.getDefiningOp<tensor::ExtractOp>().getIndices())
      indices.push_back(nest.copyOf(at));
  }

  Placement placement;
  FunctionSizes known;
  int64_t spare = std::ssize(nest.sizes);
  for (auto [dimension, at] : llvm::enumerate(indices)) {
    Extent extent(read.source, dimension);
    auto loop = at.value().getDefiningOp<linalg::IndexOp>();
    if (loop && !llvm::is_contained(placement.loops, loop.getDim()) &&
        (read.map || known.of(extent) == known.of(nest.sizes[loop.getDim()]))) {
      placement.loops.push_back(loop.getDim());
      continue;
    }
    placement.loops.push_back(spare++);
    if (extent.staticSize() == 1)
      continue;
    Expr last = nest.outside([&] { return sizeOf(b, extent) - 1; });
    placement.keys.emplace_back(placement.loops.back(), clamp(at, 0, last));
  }
  return placement;
}

/// If `guard` orders a loop that is `kept` against one that is summed, as in a
/// running sum, gives the same test with the summed loop first.
static Value mirrorLoopTest(Builder &b, Value guard, ArrayRef<int64_t> kept) {
  using enum arith::CmpIPredicate;
  auto test = guard.getDefiningOp<arith::CmpIOp>();
  auto lhs = test ? test.getLhs().getDefiningOp<linalg::IndexOp>() : nullptr;
  auto rhs = test ? test.getRhs().getDefiningOp<linalg::IndexOp>() : nullptr;
  if (!lhs || !rhs || !llvm::is_contained(kept, lhs.getDim()) ||
      llvm::is_contained(kept, rhs.getDim()))
    return {};
  for (auto [predicate, mirrored] :
       {std::pair(slt, sgt), {sle, sge}, {sgt, slt}, {sge, sle}})
    if (test.getPredicate() == predicate)
      return arith::CmpIOp::create(b, mirrored, rhs, lhs);
  return {};
}

/// Whether `guard` holds at just one position of a loop that is not `kept`, as
/// in a scatter.
static bool picksOneTerm(Value guard, ArrayRef<int64_t> kept) {
  if (auto both = guard.getDefiningOp<arith::AndIOp>())
    return picksOneTerm(both.getLhs(), kept) ||
           picksOneTerm(both.getRhs(), kept);
  auto test = guard.getDefiningOp<arith::CmpIOp>();
  auto loop = test ? test.getRhs().getDefiningOp<linalg::IndexOp>() : nullptr;
  return loop && test.getPredicate() == arith::CmpIPredicate::eq &&
         !llvm::is_contained(kept, loop.getDim());
}

/// Adds `term` to the element of `total` that it belongs to. Scatters, gathers
/// and running sums take the forms of SparseReductions.h, and so linear time.
static Expr accumulate(LoopNest &nest, const Placement &placement, Expr total,
                       Adjoint term) {
  Builder &b = total.builder();
  Expr belongs = constant(b, b.getI1Type(), 1);
  for (auto [loop, key] : placement.keys)
    belongs = equal(key, nest.index(loop)) & belongs;
  llvm::erase_if(term.guards, [&](Value guard) {
    Value test;
    if (picksOneTerm(guard, placement.loops))
      test = guard;
    else if (placement.keys.empty())
      test = mirrorLoopTest(b, guard, placement.loops);
    if (test)
      belongs = Expr(b, test) & belongs;
    return test != nullptr;
  });
  return select(belongs, total + term.resolve().to(total.type()), total);
}

static LogicalResult pullBack(linalg::LinalgOp op, ArrayRef<Seed> seeds,
                              const Read &read, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  LoopNest nest(b, op);
  Value element = nest.copyOf(read.element);
  ScalarAdjoints scalars(b, element);
  SmallVector<std::pair<Expr, Expr>> cotangents;
  for (const Seed &seed : seeds) {
    // What a mask in a later op has hidden arrives as an exact 0.
    Expr g = nest.read(seed.cotangent, seed.map);
    cotangents.emplace_back(g, notEqual(g.to(getWideType(g.type())), 0));
    scalars.add(nest.copyOf(seed.yielded), {g, {cotangents.back().second}});
  }
  if (failed(scalars.sweep()))
    return failure();
  std::optional<Adjoint> term = scalars.of(element);
  if (!term)
    return success();

  Placement placement = place(b, nest, read);
  auto count = SaturatedInteger::wrap(1);
  bool sums = !placement.keys.empty();
  for (auto [loop, size] : llvm::enumerate(op.getStaticLoopRanges()))
    if (!llvm::is_contained(placement.loops, loop)) {
      count = count * SaturatedInteger::wrap(size);
      sums = true;
    }
  for (auto [seed, cotangent] : llvm::zip_equal(seeds, cotangents)) {
    if (skipConversions(term->value) != cotangent.first)
      continue;
    llvm::erase(term->guards, cotangent.second.value());
    if (!sums && term->guards.empty() && read.map == seed.map) {
      nest.outside([&] { adjoints.add(read.source, seed.cotangent); });
      return success();
    }
  }

  Type type = element.getType();
  if (sums)
    type = placement.keys.empty() && op.getNumReductionLoops() == 0
               ? getSumType(type, count.asInteger())
               : getWideType(type);
  Value start = nest.outside([&] {
    return sums ? createZeros(b, read.source, type)
                : createEmptyCotangent(b, read.source);
  });
  Value gradient = nest.finish({start, placement.loops}, [&](Expr total) {
    return sums ? accumulate(nest, placement, total, *term)
                : term->resolve().to(type);
  });
  adjoints.add(read.source, gradient);
  return success();
}

static FailureOr<SmallVector<Read>> findReads(linalg::LinalgOp op,
                                              Adjoints &adjoints) {
  SmallVector<Read> reads;
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
    if (op.payloadUsesValueFromOperand(operand) &&
        (op.isDpsInput(operand) || op.getNumReductionLoops() == 0))
      reads.push_back({op.getMatchingBlockArgument(operand), operand->get(),
                       op.getMatchingIndexingMap(operand)});
  SetVector<Value> captures;
  getUsedValuesDefinedAbove(op->getRegions(), captures);
  for (Value capture : captures)
    if (!isa<TensorType>(capture.getType()))
      reads.push_back({capture, capture});
  op->walk([&](tensor::ExtractOp extract) {
    reads.push_back({extract, extract.getTensor()});
  });
  llvm::erase_if(
      reads, [&](const Read &read) { return !adjoints.wants(read.source); });
  for (Read &read : reads)
    if (auto loop =
            read.element.getParentRegion()->getParentOfType<scf::ForOp>();
        loop && op->isAncestor(loop))
      return refuseGradient(loop) << " in scalar code";
  return reads;
}

/// Whether the parallel loops of `op` run over all of `init`, and no further.
static bool coversItsOutput(linalg::LinalgOp op, OpOperand &init) {
  AffineMap map = op.getMatchingIndexingMap(&init);
  for (auto [index, size] : llvm::zip(map.getResults(), op.getShape(&init)))
    if (!isa<AffineDimExpr>(index) && size != 1)
      return false;
  for (auto [loop, kind, size] :
       llvm::enumerate(op.getIteratorTypesArray(), op.getStaticLoopRanges()))
    if (size != 1 &&
        linalg::isParallelIterator(kind) != map.isFunctionOfDim(loop))
      return false;
  return true;
}

LogicalResult differentiateLinalg(linalg::LinalgOp op, Adjoints &adjoints) {
  SmallVector<Seed> seeds;
  for (OpOperand &init : op.getDpsInitsMutable()) {
    Value cotangent = adjoints.of(
        op->getResult(init.getOperandNumber() - op.getNumDpsInputs()));
    if (!cotangent)
      continue;
    AffineMap map = op.getMatchingIndexingMap(&init);
    if (!map.isProjectedPermutation(/*allowZeroInResults=*/true) ||
        !coversItsOutput(op, init))
      return refuseGradient(op) << ": it must write each element once";
    if (op.getNumReductionLoops() > 0) {
      ReducedOutput reduction(op, init);
      if (!reduction.isSum()) {
        if (failed(reduction.differentiate(cotangent, adjoints)))
          return failure();
        continue;
      }
      adjoints.add(init.get(), cotangent);
    }
    seeds.push_back({cotangent, op.getMatchingYieldValue(&init)->get(), map});
  }
  if (seeds.empty())
    return success();
  FailureOr<SmallVector<Read>> reads = findReads(op, adjoints);
  return success(succeeded(reads) &&
                 llvm::all_of(*reads, [&](const Read &read) {
                   return succeeded(pullBack(op, seeds, read, adjoints));
                 }));
}

} // namespace attn
