// The rule of attn.attention: one attn.attention_backward, whose `derivative`
// is the reverse of the forward op's regions.

#include "dialect/GradientOps.h"
#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Gradient/ScalarAdjoints.h"
#include "lib/Lowering/Plain.h"
#include "lib/Sizes/Stretch.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

static View outputOf(AttentionOp op) {
  return View(op.getResult(0), op.getOutputLayoutAttr());
}

/// An uninitialised f32 tensor with the first `rank` sizes of `op`'s result.
static Value createFloats(Builder &b, AttentionOp op, int64_t rank) {
  View output(op.getOutputs()[0], op.getOutputLayoutAttr());
  SmallVector<OpFoldResult> sizes;
  for (int64_t i : llvm::seq(rank))
    sizes.push_back(tensor::getMixedSize(b, b.getLoc(), output.tensor,
                                         output[i].dimension));
  return tensor::EmptyOp::create(b, sizes, b.getF32Type());
}

/// A copy of `op` with other outputs.
static AttentionOp copyWith(Builder &b, AttentionOp op, ValueRange outputs) {
  OwningOpRef<AttentionOp> draft = op.clone();
  draft->getOutputsMutable().assign(outputs);
  OperationState state(op.getLoc(), op->getName(), (*draft)->getOperands(),
                       outputs.getTypes(), (*draft)->getAttrs());
  for (Region &region : (*draft)->getRegions())
    state.addRegion()->takeBody(region);
  return cast<AttentionOp>(b.create(state));
}

//===----------------------------------------------------------------------===//
// Reductions of rows
//===----------------------------------------------------------------------===//

/// Within a region, the element of `rows` for the region's own row. The tensor
/// becomes the next of `captures`.
static Expr readRow(Builder &b, Value rows, ValueRange coordinates,
                    SmallVectorImpl<Value> &captures) {
  captures.push_back(rows);
  Value table = b.getBlock()->addArgument(typeInRegion(rows), rows.getLoc());
  return {b, ReadOp::create(b, table, coordinates.drop_back())};
}

/// Kernels differ by this much in how they round one formula.
static Expr isTied(Expr term, Expr maximum) {
  Expr slack = max(maximum, -maximum) * 0x1p-21;
  Expr isNear = term >= maximum - slack;
  return isNear | equal(term, maximum);
}

/// Reduces `value(key)` over the keys that tie for the maximum of `op`'s row.
static Value reduceTies(Builder &b, AttentionOp op, RowReduction reduction,
                        function_ref<Expr(Expr key)> value) {
  auto pass = cast<AttentionOp>(b.clone(*op));
  pass.setReduction(reduction);
  OpBuilder::InsertionGuard guard(b);
  if (pass.getScore().empty())
    addIdentityBody(b, pass.getScore());
  Operation *yield = pass.getScore().front().getTerminator();
  b.setInsertionPoint(yield);
  SmallVector<Value> added, point(pass.getScore().getArguments().slice(
                                op.getProductCount(), op.getRank()));
  Expr ties = isTied({b, yield->getOperands().back()},
                     readRow(b, op.getResult(1), point, added));
  pass.getCapturesMutable().append(added);
  if (!pass.getMask().empty())
    pass.getMask().addArgument(typeInRegion(added[0]), b.getLoc());
  Expr term = select(ties, value({b, point.back()}), 0);
  yield->setOperands(unwrap({term.like(0), term}));
  return pass.getResult(1);
}

//===----------------------------------------------------------------------===//
// The derivative
//===----------------------------------------------------------------------===//

namespace {

/// The `derivative` region for an attention, and the operands that it needs.
class Derivative {
public:
  Derivative(AttentionOp op, Adjoints &adjoints)
      : op(op), adjoints(adjoints), b(adjoints.b) {}

  /// `hasWeights` says whether the scores have a cotangent, and `ofReduction`
  /// is that of the rows' reduction, or null.
  LogicalResult build(bool hasWeights, Value ofReduction);

  Region region;
  /// Beyond those of the attention.
  SmallVector<Value> captures;
  /// The value whose gradient each sum is.
  SetVector<Value> summed;

private:
  SmallVector<Value> copy(Region &from, ValueRange leading);
  Adjoint shareOut(Value ofReduction, Expr term);
  Value findSource(Value scalar);

  AttentionOp op;
  Adjoints &adjoints;
  Builder &b;
  /// For a maximum: how many keys of each row reach it, and the last of them.
  Value ties, winner;
  SmallVector<Value> point, tables;
};

} // namespace

/// Gives what the copy yields.
SmallVector<Value> Derivative::copy(Region &from, ValueRange leading) {
  if (from.empty())
    return leading;
  SmallVector<Value> arguments(leading);
  arguments.append(point);
  arguments.append(tables);
  IRMapping values;
  values.map(from.getArguments(), arguments);
  copyScalarCode(b, from.front(), values);
  return llvm::map_to_vector(from.front().back().getOperands(),
                             [&](Value x) { return values.lookup(x); });
}

/// The cotangent of one term of the reduction. The backward kernel sums its
/// products in another order, so a lone maximum is known by its key.
Adjoint Derivative::shareOut(Value ofReduction, Expr term) {
  Expr g = readRow(b, ofReduction, point, captures);
  if (!ties)
    return {g};
  Expr count = readRow(b, ties, point, captures);
  Expr key = Expr(b, point.back()).toF32();
  Expr wins = equal(key, readRow(b, winner, point, captures));
  Expr isNear = isTied(term, readRow(b, op.getResult(1), point, captures));
  Expr shares = isNear & (count > 1);
  return Adjoint{g / max(count, 1)}.where(wins | shares);
}

/// What outside the op `scalar` is an element of, if it has a gradient.
Value Derivative::findSource(Value scalar) {
  auto read = scalar.getDefiningOp<ReadOp>();
  const Value *table = llvm::find(tables, read ? read.getTable() : scalar);
  if (table == tables.end() || !isa<FloatType>(scalar.getType()))
    return {};
  Value source = op.getCaptures()[table - tables.begin()];
  // Indices are clamped, so a broadcast's sum stays as small as its source.
  while (Stretch::match(source.getDefiningOp()))
    source = source.getDefiningOp()->getOperand(0);
  return adjoints.wants(source) ? source : Value();
}

LogicalResult Derivative::build(bool hasWeights, Value ofReduction) {
  if (ofReduction && op.getReduction() == RowReduction::Max) {
    ties = reduceTies(b, op, RowReduction::Sum,
                      [&](Expr) { return f32Constant(b, 1); });
    winner = reduceTies(b, op, RowReduction::Max,
                        [](Expr key) { return key.toF32(); });
  }
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&region.emplaceBlock());
  auto take = [&](Type type) -> Value {
    return region.addArgument(type, op.getLoc());
  };
  auto takeAll = [&](size_t count, Type type) {
    return llvm::map_to_vector(SmallVector<Type>(count, type), take);
  };
  Type f32 = b.getF32Type();
  SmallVector<Value> products = takeAll(op.getProductCount(), f32);
  Expr ds(b, take(f32)), p(b, take(f32)), dw(b, take(f32));
  point = takeAll(op.getRank(), b.getIndexType());
  for (Value capture : op.getCaptures())
    tables.push_back(take(typeInRegion(capture)));

  SmallVector<Value> scores = copy(op.getScore(), products);
  Value weight = copy(op.getWeight(), p.value()).front();
  SmallVector<Value> reads(tables);
  llvm::append_range(reads, region.getOps<ReadOp>());
  llvm::erase_if(reads, [&](Value x) { return !findSource(x); });
  SmallVector<Value> sources = reads;
  if (adjoints.wants(op.getQuery()) || adjoints.wants(op.getKey()))
    sources.append(products);

  ScalarAdjoints scalars(b, sources);
  if (hasWeights) {
    scalars.add(scores.front(), {ds});
    scalars.add(weight, {dw});
  }
  if (ofReduction)
    scalars.add(scores.back(), shareOut(ofReduction, {b, scores.back()}));
  if (failed(scalars.sweep()))
    return failure();
  for (Value read : reads) {
    std::optional<Adjoint> term = scalars.of(read);
    if (!term)
      continue;
    summed.insert(findSource(read));
    auto indexed = read.getDefiningOp<ReadOp>();
    AccumulateOp::create(b, term->resolve().toF32(),
                         llvm::find(summed, findSource(read)) - summed.begin(),
                         indexed ? ValueRange(indexed.getIndices())
                                 : ValueRange());
  }
  YieldOp::create(b, llvm::map_to_vector(products, [&](Value x) -> Value {
                    std::optional<Adjoint> dx = scalars.of(x);
                    return dx ? dx->resolve() : ds.like(0);
                  }));
  eraseUnusedCode(region.front());
  if (llvm::hasSingleElement(region.front()) &&
      llvm::equal(region.front().back().getOperands(), ValueRange(ds.value())))
    region.getBlocks().clear();
  return success();
}

//===----------------------------------------------------------------------===//
// The op
//===----------------------------------------------------------------------===//

/// Puts in place of `op` an attention that gives each row's shift and sum. In
/// their log-sum-exp alone, a large shift would leave nothing of the sum.
/// `element` is the type in which the output is kept.
static AttentionOp keepStatistics(Builder &b, AttentionOp op, Type element) {
  if (op.getNumResults() == 3)
    return op;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(op);
  auto rows = [&] { return createFloats(b, op, op.getRank() - 1); };
  Value output = op.getOutputs()[0];
  AttentionOp copy = copyWith(
      b, op, {createEmptyCotangent(b, output, element), rows(), rows()});
  op.getResult(0).replaceAllUsesWith(
      convertFloats(b, copy.getResult(0), getElementTypeOrSelf(output)));
  if (op.getNumResults() == 2)
    op.getResult(1).replaceAllUsesWith(mapTensors(
        b, {whole(copy.getResult(1)), whole(copy.getResult(2))},
        whole(op.getOutputs()[1]),
        [](Elements x) { return (x[0] + log(x[1])).to(x[2].type()); }));
  return copy;
}

/// D = dO · O − dL for each row. Either cotangent may be null.
static Value computeRowTerms(Builder &b, AttentionOp op, Value dO, Value dL) {
  View output = outputOf(op);
  Indexed terms = fillAlong(
      b, output.tensor, ArrayRef(output.layout).drop_back(), b.getF32Type(), 0);
  if (dO)
    terms.operand =
        mapTensors(b, {whole(dO), whole(output.tensor)}, terms, [](Elements x) {
          Expr left = x[0].toF32();
          return x[2] + left * x[1].toF32();
        });
  return dL ? mapTensors(b, whole(dL), whole(terms.operand),
                         [](Elements x) { return x[1] - x[0].toF32(); })
            : terms.operand;
}

/// A copy of `op` that reads K and V out of their pages first.
static AttentionOp gatherPages(Builder &b, AttentionOp op) {
  auto gather = [&](const View &cache) {
    return createInferred<PagedOp>(b, getElementTypeOrSelf(cache.tensor),
                                   transpose(b, cache.tensor, cache.layout),
                                   op.getPageTable());
  };
  Value key = gather(keyOf(op)), value = gather(valueOf(op));
  auto copy = cast<AttentionOp>(b.clone(*op));
  copy.getKeyMutable().assign(key);
  copy.getValueMutable().assign(value);
  copy.getPageTableMutable().clear();
  copy.removeKeyLayoutAttr();
  copy.removeValueLayoutAttr();
  return copy;
}

static SmallVector<Value> peelEpilogue(Builder &b, AttentionOp op) {
  SmallVector<Value> outputs(op.getOutputs());
  outputs[0] = createFloats(b, op, op.getRank());
  AttentionOp bare = copyWith(b, op, outputs);
  bare.getEpilogue().getBlocks().clear();
  bare.getEpilogueCapturesMutable().clear();
  bare.removeOutputLayoutAttr();
  SmallVector<Value> results(bare.getResults());
  Value rows = applyEpilogue(b, {op.getEpilogue(), op.getEpilogueCaptures()},
                             results[0]);
  rows = transpose(b, rows, invertPermutationVector(outputOf(op).layout));
  results[0] = convertFloats(b, rows, getElementTypeOrSelf(op.getResult(0)));
  return results;
}

static void addBackward(AttentionOp op, Derivative &derivative, Value dO,
                        ValueRange statistics, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  SmallVector<Value> sources, gradients, sums;
  for (Value operand : op->getOperands().take_front(3)) {
    gradients.emplace_back();
    if (!adjoints.wants(operand) || (gradients.size() == 3 && !dO))
      continue;
    sources.push_back(operand);
    gradients.back() = createEmptyLike(b, operand);
  }
  for (Value source : derivative.summed) {
    sources.push_back(source);
    Type element = getElementTypeOrSelf(source);
    sums.push_back(createEmptyCotangent(
        b, source, element.isF64() ? b.getF32Type() : element));
  }
  if (sources.empty())
    return;
  if (!dO)
    dO =
        createZeros(b, op.getOutputs()[0], getElementTypeOrSelf(op.getQuery()));
  auto backward = AttentionBackwardOp::create(
      b, op, dO, statistics, gradients[0], gradients[1], gradients[2], sums);
  for (Value capture : derivative.captures)
    backward.addCapture(capture);
  backward.getDerivative().takeBody(derivative.region);
  for (auto [source, gradient] :
       llvm::zip_equal(sources, backward.getResults()))
    adjoints.add(source, gradient);
}

static LogicalResult attention(AttentionOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  if (!op.getEpilogue().empty())
    return adjoints.rewrite(op, [&] { return peelEpilogue(b, op); });
  SmallVector<Value> cotangents = llvm::map_to_vector(
      op.getResults(), [&](Value x) { return adjoints.of(x); });
  cotangents.resize(3);
  Value dO = cotangents[0], ofRows = cotangents[1];
  if (op.getNumResults() == 3 && (ofRows || cotangents[2]))
    return refuseGradient(op)
           << " by its shift or its sum; use its log-sum-exp";
  if (dO)
    dO = convertFloats(b, dO, getElementTypeOrSelf(op.getQuery()));

  bool isSoftmax = !op.getUnnormalized();
  Derivative derivative(op, adjoints);
  if (failed(derivative.build(isSoftmax || dO, isSoftmax ? Value() : ofRows)))
    return failure();
  SmallVector<Value> statistics;
  if (isSoftmax) {
    // In a gradient of more than 16 bits, the rounding of O would show.
    bool isFine = llvm::any_of(derivative.summed, [](Value source) {
      return getElementTypeOrSelf(source).getIntOrFloatBitWidth() > 16;
    });
    op = keepStatistics(
        b, op, isFine ? b.getF32Type() : getElementTypeOrSelf(op.getResult(0)));
    statistics = {op.getResult(1), op.getResult(2),
                  computeRowTerms(b, op, dO, ofRows)};
  }
  return adjoints.sweep([&] {
    addBackward(op.getPageTable() ? gatherPages(b, op) : op, derivative, dO,
                statistics, adjoints);
  });
}

void attachAttentionRule(MLIRContext *context) {
  attachRule<attention, AttentionOp>(context);
}

} // namespace attn
