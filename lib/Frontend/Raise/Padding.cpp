// Padding arrives as a choice between a constant and a shifted read.

#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Frontend/Raise/Scores.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// What is not negative just where `test` holds.
static std::optional<Size> findBound(arith::CmpIOp test, FunctionSizes &sizes) {
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate order = test.getPredicate();
  Size excess = sizes.of(test.getLhs()) - sizes.of(test.getRhs());
  if (order == sge || order == sgt)
    return excess - (order == sgt);
  if (order == sle || order == slt)
    return 0 - excess - (order == slt);
  return std::nullopt;
}

/// Scores that are padded with one column are joined to it, which may be a
/// sink.
static LogicalResult raisePadding(linalg::GenericOp op,
                                  PatternRewriter &rewriter, Builder &b,
                                  FunctionSizes &sizes) {
  auto choice =
      op.getBody()->back().getNumOperands() == 1
          ? op.getBody()->back().getOperand(0).getDefiningOp<arith::SelectOp>()
          : nullptr;
  auto read = choice ? choice.getTrueValue().getDefiningOp<tensor::ExtractOp>()
                     : nullptr;
  if (!read || !isPointwise(op) ||
      !op.getIndexingMapsArray().back().isIdentity() ||
      !matchPattern(choice.getFalseValue(), m_Constant()) ||
      !choice.getCondition().getDefiningOp<arith::CmpIOp>() ||
      op.getNumLoops() == 0 || read.getIndices().size() != op.getNumLoops() ||
      !isOfAttention(read.getTensor()))
    return rewriter.notifyMatchFailure(
        op, "it does not choose between scores and a constant");
  std::optional<Size> bound =
      findBound(choice.getCondition().getDefiningOp<arith::CmpIOp>(), sizes);
  // A loop without an index equals no position.
  Sizes point(op.getNumLoops(), Size(INT64_MAX) + 1);
  for (auto index : op.getOps<linalg::IndexOp>())
    point[index.getDim()] = sizes.of(index.getResult());
  Sizes shape = sizes.ofShape(read.getTensor());
  bool isFirst = bound == point.back() - 1;
  bool isLast = bound == shape.back() - 1 - point.back();
  point.back() = point.back() - isFirst;
  shape.back() = shape.back() + 1;
  if ((!isFirst && !isLast) || shape != sizes.ofShape(op.getResult(0)) ||
      !llvm::all_of(llvm::seq(point.size()), [&](size_t i) {
        return shape[i] == 1 || sizes.of(read.getIndices()[i]) == point[i];
      }))
    return rewriter.notifyMatchFailure(op, "it does not add just one column");

  SmallVector<OpFoldResult> column =
      tensor::getMixedSizes(b, b.getLoc(), read.getTensor());
  column.back() = b.getIndexAttr(1);
  Value number = b.clone(*choice.getFalseValue().getDefiningOp())->getResult(0);
  Value empty = tensor::EmptyOp::create(b, column, number.getType());
  SmallVector<Value> parts = {
      read.getTensor(), linalg::FillOp::create(b, number, empty).getResult(0)};
  if (isFirst)
    std::swap(parts[0], parts[1]);
  Value joined = tensor::ConcatOp::create(b, op.getNumLoops() - 1, parts);
  rewriter.replaceOp(op, castTo(b, joined, op.getType(0)));
  return success();
}

void addPaddingRewrite(Rewrites &rewrites) {
  rewrites.add("raise-padding", raisePadding);
}

} // namespace attn
