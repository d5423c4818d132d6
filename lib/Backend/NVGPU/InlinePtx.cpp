#include "lib/Backend/NVGPU/InlinePtx.h"

#include "dialect/AttnDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// "{$first, …}"
std::string operandList(size_t first, size_t count) {
  SmallVector<std::string> names;
  for (size_t i = first; i < first + count; ++i)
    names.push_back(fmt::format("${}", i));
  return "{" + llvm::join(names, ", ") + "}";
}

/// Replaces `op` by one instruction. Its operands are numbered as the op's f32
/// results, then `inputs`. Each of `tied` shares the register of a result.
void replaceWithPtx(PatternRewriter &rewriter, Operation *op, StringRef text,
                    ValueRange inputs, ValueRange tied) {
  SmallVector<std::string> constraints(op->getNumResults(), "=f");
  for (Value input : inputs)
    constraints.push_back(input.getType().isInteger(64) ? "l" : "r");
  for (size_t i = 0; i < tied.size(); ++i)
    constraints.push_back(std::to_string(i));
  SmallVector<Value> operands(inputs);
  llvm::append_range(operands, tied);

  Type type = LLVM::LLVMStructType::getLiteral(
      op->getContext(), llvm::to_vector(op->getResultTypes()));
  Value packed = LLVM::InlineAsmOp::create(
                     rewriter, op->getLoc(), type, operands, text,
                     llvm::join(constraints, ","), /*has_side_effects=*/true,
                     /*is_align_stack=*/false, LLVM::TailCallKind::None,
                     /*asm_dialect=*/nullptr, /*operand_attrs=*/nullptr)
                     .getRes();
  SmallVector<Value> results;
  for (int64_t i = 0; i < op->getNumResults(); ++i)
    results.push_back(
        LLVM::ExtractValueOp::create(rewriter, op->getLoc(), packed, i));
  rewriter.replaceOp(op, results);
}

LogicalResult lowerWgmma(WgmmaOp op, PatternRewriter &rewriter) {
  size_t results = op.getNumResults(), lhs = op.getLhs().size();
  bool lhsInMemory = lhs == 1;
  std::string text = fmt::format(
      "wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {2}, {3}, ${4}, "
      "{5}, 1, 1, {6}{7};",
      2 * results, op.getElementType().isF16() ? "f16" : "bf16",
      operandList(0, results),
      lhsInMemory ? fmt::format("${}", results) : operandList(results, lhs),
      results + lhs, op.getSum().empty() ? 0 : 1, lhsInMemory ? "0, " : "",
      op.getRhsRowsAreK() ? 1 : 0);
  SmallVector<Value> inputs(op.getLhs());
  inputs.push_back(op.getRhs());
  replaceWithPtx(rewriter, op, text, inputs, op.getSum());
  return success();
}

LogicalResult lowerWait(WgmmaWaitOp op, PatternRewriter &rewriter) {
  replaceWithPtx(
      rewriter, op,
      fmt::format("wgmma.wait_group.sync.aligned {};", op.getPending()), {},
      op.getInFlight());
  return success();
}

} // namespace

void populateInlinePtxPatterns(RewritePatternSet &patterns) {
  patterns.add(lowerWgmma);
  patterns.add(lowerWait);
}

} // namespace attn::nvgpu
