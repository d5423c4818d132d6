#include "lib/Gradient/Rules/LoopNest.h"

#include "lib/Gradient/ScalarAdjoints.h"

using namespace mlir;

namespace attn {

LoopNest::LoopNest(Builder &b, linalg::LinalgOp op)
    : b(b), op(op), guard(b), start(b.saveInsertionPoint()) {
  for (auto [range, known] : llvm::zip_equal(op.createLoopRanges(b, b.getLoc()),
                                             op.getStaticLoopRanges()))
    sizes.push_back(ShapedType::isStatic(known) ? b.getIndexAttr(known)
                                                : range.size);
  b.setInsertionPointToStart(&body.emplaceBlock());
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs()) {
    Value argument = op.getMatchingBlockArgument(operand);
    // No derivative of a sum depends on what has been summed so far.
    bool isTotal = op.isDpsInit(operand) && op.getNumReductionLoops() > 0;
    values.map(argument, (isTotal ? constant(b, argument.getType(), 0)
                                  : read(operand->get(),
                                         op.getMatchingIndexingMap(operand)))
                             .value());
  }
  copyScalarCode(b, *op.getBlock(), values);
}

Expr LoopNest::read(Value tensor, AffineMap map) {
  inputs.emplace_back(tensor, map);
  return {b, body.addArgument(getElementTypeOrSelf(tensor), b.getLoc())};
}

Value LoopNest::finish(const Indexed &output, function_ref<Expr(Expr)> update) {
  Value earlier =
      body.addArgument(getElementTypeOrSelf(output.operand), b.getLoc());
  linalg::YieldOp::create(b, update({b, earlier}).value());
  eraseUnusedCode(body.front());
  b.restoreInsertionPoint(start);

  unsigned count = op.getNumLoops();
  for (unsigned loop : output.loops)
    count = std::max(count, loop + 1);
  SmallVector<Value> operands;
  SmallVector<AffineMap> maps;
  for (auto [operand, map] : inputs) {
    if (body.getArgument(operands.size()).use_empty()) {
      body.eraseArgument(operands.size());
      continue;
    }
    operands.push_back(operand);
    maps.push_back(AffineMap::get(count, 0, map.getResults(), b.getContext()));
  }
  auto along = [&](ArrayRef<int64_t> loops) {
    return b.getMultiDimIdentityMap(count).getSubMap(
        llvm::to_vector_of<unsigned>(loops));
  };
  SmallVector<utils::IteratorType> kinds(count, utils::IteratorType::parallel);
  for (unsigned loop : llvm::seq(count)) {
    if (llvm::is_contained(output.loops, loop))
      continue;
    kinds[loop] = utils::IteratorType::reduction;
    if (llvm::any_of(maps, [&](AffineMap map) {
          return map.getResultPosition(b.getAffineDimExpr(loop)).has_value();
        }))
      continue;
    // A loop gets its length from an operand.
    body.insertArgument(operands.size(), b.getF32Type(), b.getLoc());
    operands.push_back(tensor::EmptyOp::create(b, sizes[loop], b.getF32Type()));
    maps.push_back(along(loop));
  }
  maps.push_back(along(output.loops));
  auto generic = linalg::GenericOp::create(
      b, output.operand.getType(), operands, output.operand, maps, kinds);
  generic.getRegion().takeBody(body);
  return generic.getResult(0);
}

} // namespace attn
