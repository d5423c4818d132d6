#include "lib/Backend/CPU/Loops/VectorBody.h"

#include "lib/Backend/CPU/Vectors.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"

using namespace mlir;

namespace attn::cpu {

bool VectorBody::supports(linalg::LinalgOp op) {
  return op.getBlock()->getNumArguments() == op->getNumOperands() &&
         llvm::all_of(op.getIndexingMapsArray(),
                      [](AffineMap map) {
                        return llvm::all_of(
                            map.getResults(),
                            llvm::IsaPred<AffineDimExpr, AffineConstantExpr>);
                      }) &&
         llvm::all_of(op.getBlock()->without_terminator(), [](Operation &x) {
           return isa<linalg::IndexOp, memref::LoadOp, arith::ConstantOp>(x) ||
                  OpTrait::hasElementwiseMappableTraits(&x);
         });
}

static Operation *findCombiningOp(linalg::LinalgOp op) {
  SmallVector<Operation *> chain;
  if (op.getNumDpsInits() != 1 ||
      !matchReduction(op.getRegionOutputArgs(), 0, chain) ||
      chain.size() != 1 || !arith::getNeutralElement(chain.front()))
    return nullptr;
  return chain.front();
}

std::optional<vector::CombiningKind>
VectorBody::findCombiner(linalg::LinalgOp op) {
  return linalg::getCombinerOpKind(findCombiningOp(op));
}

VectorBody::VectorBody(Builder &b, linalg::LinalgOp op, unsigned loop,
                       const Simd &simd, Exprs &point)
    : b(b), op(op), loop(loop), simd(simd), point(point) {
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
    if (op.isDpsInit(operand) ||
        op.getMatchingIndexingMap(operand).isFunctionOfDim(loop))
      varying.insert(op.getMatchingBlockArgument(operand));
  for (Operation &inner : op.getBlock()->without_terminator()) {
    auto index = dyn_cast<linalg::IndexOp>(inner);
    if ((index && index.getDim() == loop) ||
        llvm::any_of(inner.getOperands(), [&](Value x) { return varies(x); }))
      varying.insert_range(inner.getResults());
  }
}

void VectorBody::forEachVector(Expr begin, Expr end, const Carried &carried,
                               function_ref<void()> body) {
  int64_t size = op.getStaticLoopRanges()[loop];
  bool hasTail = ShapedType::isDynamic(size) || size % simd.lanes != 0;
  forLoop(b, begin, end, simd.lanes, carried, [&](Expr first) {
    point[loop] = first;
    count = hasTail ? min(end - first, simd.lanes) : first.like(simd.lanes);
    body();
  });
}

Expr VectorBody::activeLanes() {
  return laneNumbers(b, simd.lanes) < count.toI32();
}

Expr VectorBody::whereActive(Expr updated, Expr old) {
  return count.asConstant() ? updated : select(activeLanes(), updated, old);
}

Expr VectorBody::neutral() {
  TypedAttr number = *arith::getNeutralElement(findCombiningOp(op));
  return broadcast({b, arith::ConstantOp::create(b, number)}, simd.lanes);
}

Expr VectorBody::vectorOf(Value value) {
  return broadcast(lookUp(value), simd.lanes);
}

/// Whether one instruction moves lanes that lie `step` elements apart.
Expr VectorBody::isContiguous(Expr step) {
  Expr adjacent = equal(step, 1);
  return simd.hasMasks ? adjacent : adjacent & equal(count, simd.lanes);
}

Exprs VectorBody::indicesOf(OpOperand &operand) {
  return llvm::map_to_vector<4>(
      op.getMatchingIndexingMap(&operand).getResults(), [&](AffineExpr index) {
        if (auto dim = dyn_cast<AffineDimExpr>(index))
          return point[dim.getPosition()];
        return indexConstant(b, cast<AffineConstantExpr>(index).getValue());
      });
}

Expr VectorBody::stepOf(const Strided &memory, OpOperand &operand) {
  Expr step = indexConstant(b, 0);
  for (auto [index, stride] : llvm::zip_equal(
           op.getMatchingIndexingMap(&operand).getResults(), memory.strides))
    if (index.isFunctionOfDim(loop))
      step = step + stride;
  return step;
}

/// A boolean is a byte in memory, but a bit in a vector.
static Expr unlessBoolean(Expr contiguous, const Strided &memory) {
  return memory.elementType.isInteger(1) ? contiguous.like(0) : contiguous;
}

Expr VectorBody::loadLanes(const Strided &memory, Expr first, Expr contiguous,
                           function_ref<Expr(Expr)> offsetOfLane) {
  Buffer flat({b, memory.flat()});
  Expr lanes = constant(b, VectorType::get(simd.lanes, memory.elementType), 0);
  auto loadAll = [&] {
    if (!simd.hasMasks || count.asConstant())
      lanes = flat.load({first}, simd.lanes);
    else
      lanes = {b, vector::MaskedLoadOp::create(b, lanes.type(), flat.memref,
                                               first.value(), activeLanes(),
                                               lanes)};
  };
  ifThen(unlessBoolean(contiguous, memory), {lanes}, loadAll, [&] {
    forLoop(b, 0, count, 1, {lanes}, [&](Expr lane) {
      Expr element = flat.load({offsetOfLane(lane)});
      lanes = {b, vector::InsertOp::create(b, element, lanes,
                                           OpFoldResult(lane.value()))};
    });
  });
  return lanes;
}

Expr VectorBody::load(OpOperand &operand) {
  if (Value argument = op.getMatchingBlockArgument(&operand);
      argument.use_empty())
    return constant(b, VectorType::get(simd.lanes, argument.getType()), 0);
  Strided memory(b, operand.get());
  Expr first = memory.offsetOf(indicesOf(operand));
  Expr step = stepOf(memory, operand);
  return loadLanes(memory, first, isContiguous(step),
                   [&](Expr lane) { return first + lane * step; });
}

static Expr laneOf(Expr vector, Expr lane) {
  Builder &b = vector.builder();
  return {b, vector::ExtractOp::create(b, vector, OpFoldResult(lane.value()))};
}

void VectorBody::store(Expr vector, OpOperand &operand) {
  Strided memory(b, operand.get());
  Buffer flat({b, memory.flat()});
  Expr first = memory.offsetOf(indicesOf(operand));
  Expr step = stepOf(memory, operand);
  auto storeAll = [&] {
    if (!simd.hasMasks || count.asConstant())
      flat.store(vector, {first});
    else
      vector::MaskedStoreOp::create(b, flat.memref, first.value(),
                                    activeLanes(), vector);
  };
  ifThen(unlessBoolean(isContiguous(step), memory), {}, storeAll, [&] {
    forLoop(b, 0, count, 1, {}, [&](Expr lane) {
      flat.store(laneOf(vector, lane), {first + lane * step});
    });
  });
}

/// Where the one index that varies is the loop's own.
Expr VectorBody::loadAlong(const Strided &memory, ValueRange indices) {
  Exprs at;
  Expr step;
  for (auto [index, stride] : llvm::zip_equal(indices, memory.strides)) {
    at.push_back(varies(index) ? point[loop] : lookUp(index));
    step = varies(index) ? stride : step;
  }
  Expr first = memory.offsetOf(at);
  return loadLanes(memory, first, isContiguous(step),
                   [&](Expr lane) { return first + lane * step; });
}

/// Computed indices mostly turn out consecutive: in a row of an embedding
/// table, or in a rotated half of a head. In interleaved pairs they are
/// swapped.
Expr VectorBody::gather(memref::LoadOp load) {
  Strided memory(b, load.getMemRef());
  auto varying = llvm::filter_to_vector(load.getIndices(),
                                        [&](Value x) { return varies(x); });
  if (varying.size() == 1 && varying[0].getDefiningOp<linalg::IndexOp>())
    return loadAlong(memory, load.getIndices());
  Expr offsets = memory.offsetOf(llvm::map_to_vector<4>(
      load.getIndices(), [&](Value index) { return lookUp(index); }));
  Expr isSwapped =
      equal(laneOf(offsets, int64_t{0}) - 1, laneOf(offsets, int64_t{1}));
  isSwapped = isSwapped & equal(count % 2, 0);
  auto unswap = [&](Expr x) -> Expr {
    return {b, arith::SelectOp::create(b, isSwapped.value(),
                                       swapPairs(x).value(), x.value())};
  };
  offsets = unswap(offsets);
  Expr first = laneOf(offsets, int64_t{0});
  Expr expected = first + laneNumbers(b, simd.lanes).toIndex();
  Expr consecutive = allOf(equal(whereActive(offsets, expected), expected));
  return unswap(loadLanes(memory, first,
                          consecutive & isContiguous(first.like(1)),
                          [&](Expr lane) { return laneOf(offsets, lane); }));
}

void VectorBody::evaluateShared() {
  for (OpOperand *input : op.getDpsInputOperands()) {
    Value argument = op.getMatchingBlockArgument(input);
    if (op.isScalar(input))
      values.map(argument, input->get());
    else if (!varies(argument))
      values.map(argument, memref::LoadOp::create(b, input->get(),
                                                  unwrap(indicesOf(*input))));
  }
  for (Operation &inner : op.getBlock()->without_terminator()) {
    if (varies(inner.getResult(0)))
      continue;
    if (auto index = dyn_cast<linalg::IndexOp>(inner))
      values.map(index.getResult(), point[index.getDim()].value());
    else
      b.clone(inner, values);
  }
}

void VectorBody::evaluate(Operation &inner) {
  if (isa<linalg::IndexOp>(inner)) {
    Expr positions = point[loop] + laneNumbers(b, simd.lanes).toIndex();
    return values.map(inner.getResult(0), positions.value());
  }
  if (auto load = dyn_cast<memref::LoadOp>(inner))
    return values.map(load.getResult(), gather(load).value());
  SmallVector<Value> operands = llvm::map_to_vector(
      inner.getOperands(), [&](Value x) { return vectorOf(x).value(); });
  SmallVector<Type> types =
      llvm::map_to_vector(inner.getResultTypes(), [&](Type type) -> Type {
        return VectorType::get(simd.lanes, type);
      });
  values.map(inner.getResults(),
             clone(b, &inner, types, operands)->getResults());
}

void VectorBody::evaluate(Exprs &outputs) {
  values.map(op.getRegionOutputArgs(), unwrap(outputs));
  for (OpOperand *input : op.getDpsInputOperands())
    if (Value argument = op.getMatchingBlockArgument(input); varies(argument))
      values.map(argument, load(*input).value());
  for (Operation &inner : op.getBlock()->without_terminator())
    if (varies(inner.getResult(0)))
      evaluate(inner);
  for (auto [output, yielded] :
       llvm::zip_equal(outputs, op.getBlock()->getTerminator()->getOperands()))
    output = vectorOf(yielded);
}

} // namespace attn::cpu
