#include "lib/Backend/NVGPU/Wgmma.h"

#include "dialect/HopperOps.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn::nvgpu {

Descriptor::Descriptor(Expr offset, SwizzledLayout layout)
    : layout(layout),
      low((sharedAddress(offset) >> 4) + (layout.panelSize() >> 4 << 16)) {}

Value Descriptor::at(int bytes) const {
  constexpr int64_t groupOfRows =
      int64_t{SwizzledLayout::period} * SwizzledLayout::panelBytes;
  constexpr int64_t swizzle128 = int64_t{1} << 62;
  Builder &b = low.builder();
  Expr wide(b, arith::ExtUIOp::create(b, b.getI64Type(),
                                      (low + (bytes >> 4)).value()));
  return wide | (swizzle128 | groupOfRows >> 4 << 32);
}

Value Descriptor::atColumns(int step) const {
  return at(layout.offsetOf<int>({0, 0}, {0, 2 * step}));
}

Value Descriptor::atRows(int step) const {
  return at(16 * step * SwizzledLayout::panelBytes);
}

void addProduct(Fragment &sums, Type type, ValueRange lhs, Value rhs,
                bool rhsRowsAreK, bool fromZero, Type rhsType) {
  SmallVector<Value> sum = unwrap(sums.registers);
  auto product =
      WgmmaOp::create(sums.at(0, 0).builder(), ValueRange(sum).getTypes(), lhs,
                      rhs, fromZero ? ValueRange() : ValueRange(sum), type,
                      rhsType ? TypeAttr::get(rhsType) : nullptr, rhsRowsAreK);
  sums.carried().rebind(product.getResults());
}

void syncProducers(Builder &b) {
  // The block has barrier 0, and up to three consumers have the next.
  NVVM::BarrierOp::create(b, Type(), i32Constant(b, 4),
                          i32Constant(b, 4 * warpSize), {}, {});
}

void waitForProducts(const Carried &results, Builder &b, int pending) {
  SmallVector<Value> inFlight = results.values();
  results.rebind(
      WgmmaWaitOp::create(b, ValueRange(inFlight).getTypes(), inFlight, pending)
          .getResults());
}

//===----------------------------------------------------------------------===//
// All the inline PTX that attnc writes itself
//===----------------------------------------------------------------------===//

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

const char *nameInPtx(Type type) {
  if (type.getIntOrFloatBitWidth() == 16)
    return type.isF16() ? "f16" : "bf16";
  return isa<Float8E5M2Type>(type) ? "e5m2" : "e4m3";
}

LogicalResult lowerWgmma(WgmmaOp op, PatternRewriter &rewriter) {
  size_t results = op.getNumResults(), lhs = op.getLhs().size();
  bool lhsInMemory = lhs == 1;
  Type type = op.getElementType();
  unsigned bits = type.getIntOrFloatBitWidth();
  std::string transposes = fmt::format("{}, {}", lhsInMemory ? ", 0" : "",
                                       op.getRhsRowsAreK() ? 1 : 0);
  std::string text = fmt::format(
      "wgmma.mma_async.sync.aligned.m64n{}k{}.f32.{}.{} {}, {}, ${}, {}, 1, "
      "1{};",
      2 * results, 256 / bits, nameInPtx(type),
      nameInPtx(op.getRhsType().value_or(type)), operandList(0, results),
      lhsInMemory ? fmt::format("${}", results) : operandList(results, lhs),
      results + lhs, op.getSum().empty() ? 0 : 1, bits == 16 ? transposes : "");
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

void populateWgmmaPatterns(RewritePatternSet &patterns) {
  patterns.add(lowerWgmma);
  patterns.add(lowerWait);
}

} // namespace attn::nvgpu
