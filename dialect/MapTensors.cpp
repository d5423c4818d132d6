#include "dialect/MapTensors.h"

#include "dialect/Pointwise.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

Loops loopsOf(Value shaped) {
  return llvm::to_vector(llvm::seq<int64_t>(rankOf(shaped)));
}

/// The size and the loop of each of an operand's dimensions.
static auto dimensionsOf(const Indexed &indexed) {
  ArrayRef<int64_t> shape;
  if (rankOf(indexed.operand) > 0)
    shape = shapeOf(indexed.operand);
  return llvm::zip_equal(ArrayRef(shape),
                         ArrayRef(indexed.loops).take_back(shape.size()));
}

static SmallVector<AffineMap> inferMaps(Builder &b,
                                        ArrayRef<Indexed> operands) {
  // A loop is 1 long only if every dimension along it is.
  SmallVector<bool> isLong;
  for (const Indexed &indexed : operands)
    for (auto [size, loop] : dimensionsOf(indexed)) {
      isLong.resize(std::max<size_t>(isLong.size(), loop + 1));
      isLong[loop] |= size != 1;
    }
  SmallVector<AffineMap> maps;
  for (const Indexed &indexed : operands) {
    bool isInput = &indexed != &operands.back();
    SmallVector<AffineExpr> indices;
    for (auto [size, loop] : dimensionsOf(indexed))
      indices.push_back(isInput && size == 1 && isLong[loop]
                            ? b.getAffineConstantExpr(0)
                            : b.getAffineDimExpr(loop));
    maps.push_back(AffineMap::get(isLong.size(), 0, indices, b.getContext()));
  }
  return maps;
}

Value mapTensors(Builder &b, ArrayRef<Indexed> inputs, const Indexed &output,
                 function_ref<Expr(ArrayRef<Expr>)> body) {
  SmallVector<Indexed> operands(inputs);
  operands.push_back(output);
  SmallVector<AffineMap> maps = inferMaps(b, operands);
  SmallVector<utils::IteratorType> iterators(maps.back().getNumDims(),
                                             utils::IteratorType::reduction);
  for (int64_t loop : output.loops)
    iterators[loop] = utils::IteratorType::parallel;

  SmallVector<Type> results;
  if (isa<TensorType>(output.operand.getType()))
    results.push_back(output.operand.getType());
  auto op = linalg::GenericOp::create(
      b, results,
      llvm::map_to_vector(inputs, [](const Indexed &x) { return x.operand; }),
      output.operand, maps, iterators,
      [](OpBuilder &, Location, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(op.getBody());
  linalg::YieldOp::create(b,
                          body(wrap(b, op.getBody()->getArguments())).value());
  return results.empty() ? Value() : op.getResult(0);
}

Indexed fillAlong(Builder &b, Value model, ArrayRef<int64_t> loops,
                  Type element, double number) {
  SmallVector<int64_t> shape;
  Exprs sizes;
  for (int64_t loop : loops) {
    shape.push_back(shapeOf(model)[loop]);
    sizes.push_back(sizeOf(b, {model, loop}));
  }
  Value empty = createEmpty(b, RankedTensorType::get(shape, element), sizes);
  Value filler = constant(b, element, number);
  return {linalg::FillOp::create(b, filler, empty).getResult(0), loops};
}

Indexed destinationFor(Builder &b, Value result, Value input) {
  auto isRealUse = [](Operation *user) { return !isa<tensor::DimOp>(user); };
  Operation *producer = input.getDefiningOp();
  if (producer && input.getType() == result.getType() &&
      (isa<AttnDialect>(producer->getDialect()) ||
       isa<linalg::LinalgOp>(producer) || isElementwiseOnTensors(producer)) &&
      llvm::count_if(input.getUsers(), isRealUse) == 1)
    return whole(input);
  return whole(createEmptyLike(b, result));
}

Expr loopIndex(Builder &b, int64_t loop) {
  // The op may not stand in a loop nested in the map's body.
  OpBuilder::InsertionGuard guard(b);
  Region *region = b.getInsertionBlock()->getParent();
  b.setInsertionPointToStart(
      region->getParentOfType<linalg::GenericOp>().getBody());
  return {b, linalg::IndexOp::create(b, loop)};
}

Expr load(Value buffer, ArrayRef<Expr> indices) {
  Builder &b = indices.front().builder();
  return {b, memref::LoadOp::create(b, buffer, unwrap(indices))};
}

void store(Expr element, Value buffer, ArrayRef<Expr> indices) {
  memref::StoreOp::create(element.builder(), element, buffer, unwrap(indices));
}

Expr extract(Builder &b, Value tensor, ArrayRef<Expr> indices) {
  return {b, tensor::ExtractOp::create(b, tensor, unwrap(indices))};
}

template <typename Op>
static Expr call(Expr operand) {
  return {operand.builder(), Op::create(operand.builder(), operand.value())};
}

Expr exp(Expr operand) { return call<math::ExpOp>(operand); }
Expr log(Expr operand) { return call<math::LogOp>(operand); }
Expr sqrt(Expr operand) { return call<math::SqrtOp>(operand); }

Exprs getPoint(Builder &b, Value tensor) {
  return llvm::map_to_vector<4>(
      loopsOf(tensor), [&](int64_t loop) { return loopIndex(b, loop); });
}

} // namespace attn
