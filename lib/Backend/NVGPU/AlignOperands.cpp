// cp.async and TMA move aligned runs of 16 bytes. Rather than give every kernel
// a second, slow way to load, the host copies the rare operand that has none.

#include "attn/Passes.h"
#include "dialect/GradientOps.h"
#include "dialect/ProductOps.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Backend/NVGPU/ScaledBytes.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_ALIGNOPERANDSPASS
#include "attn/Passes.h.inc"

namespace {

class Aligner {
public:
  Aligner(Builder &b, Value original)
      : b(b), original(original), type(cast<MemRefType>(original.getType())),
        memory(b, original), bytes(type.getElementTypeBitWidth() / 8),
        chunk(nvgpu::chunkBytes / bytes) {}

  /// The original, or a view of the copy if `needsCopy`.
  Value choose(bool isOutput);

  void copyIn() const { copy(original, standIn); }
  void copyOut() const { copy(standIn, original); }

private:
  Expr isAligned() const;
  Value view(Value base, Expr offset, ArrayRef<Expr> strides) const;
  void copy(Value from, Value to) const {
    ifThen(needsCopy, {}, [&] { linalg::CopyOp::create(b, from, to); });
  }

  Builder &b;
  Value original, standIn;
  MemRefType type;
  Strided memory;
  /// Bytes in an element, and elements in a chunk.
  int64_t bytes, chunk;
  Expr needsCopy;
};

Expr Aligner::isAligned() const {
  Expr address = nvgpu::addressOf(memory);
  Expr aligned =
      equal((address + memory.offset * bytes) % nvgpu::chunkBytes, 0);
  for (auto [size, stride] :
       llvm::zip(ArrayRef(memory.sizes).drop_back(), memory.strides))
    aligned =
        aligned & ((size <= 1) | ((stride >= 0) & equal(stride % chunk, 0)));
  return aligned & (memory.rowStride() <= nvgpu::maxRowStride);
}

Value Aligner::view(Value base, Expr offset, ArrayRef<Expr> strides) const {
  SmallVector<OpFoldResult> mixedStrides(llvm::map_range(
      strides.drop_back(), [](Expr stride) { return stride.value(); }));
  mixedStrides.push_back(b.getIndexAttr(1));
  SmallVector<int64_t> known(type.getRank(), ShapedType::kDynamic);
  known.back() = 1;
  auto layout = b.getAttr<StridedLayoutAttr>(ShapedType::kDynamic, known);
  return memref::ReinterpretCastOp::create(
      b, MemRefType::get(type.getShape(), type.getElementType(), layout), base,
      OpFoldResult(offset.value()),
      memref::getMixedSizes(b, b.getLoc(), original), mixedStrides);
}

Value Aligner::choose(bool isOutput) {
  Expr width = memory.sizes.back();
  // Kernels store a row that is not whole chunks element by element.
  bool needsAlignment = !isOutput || type.getShape().back() % chunk == 0;
  Expr usable = (width <= 1) | equal(memory.strides.back(), 1);
  needsCopy = !(needsAlignment ? usable & isAligned() : usable);

  Exprs strides(type.getRank(), width.like(1));
  Expr elements = ceilDiv(width, chunk) * chunk;
  for (int64_t i = type.getRank() - 2; i >= 0; --i) {
    strides[i] = elements;
    elements = elements * memory.sizes[i];
  }
  Value buffer = memref::AllocOp::create(
      b, MemRefType::get({ShapedType::kDynamic}, type.getElementType()),
      select(needsCopy, elements, 0).value());
  Expr zero = width.like(0);
  standIn = view(buffer, zero, strides);
  return arith::SelectOp::create(
      b, needsCopy.value(), standIn,
      view(memory.base, memory.offset, memory.strides));
}

void alignInput(Builder &b, OpOperand &input) {
  if (auto op = dyn_cast<LoadRegions>(input.getOwner());
      op && op.getLoad(input.getOperandNumber()))
    return;
  Aligner aligner(b, input.get());
  input.set(aligner.choose(/*isOutput=*/false));
  aligner.copyIn();
}

/// TMA may be asked for the stored numbers, if all of the op's matrices are
/// fp8.
void alignBytes(Builder &b, LoadRegions op) {
  using nvgpu::ScaledBytes;
  SmallVector<ScaledBytes, 0> all = ScaledBytes::matchAll(op);
  if (all.empty())
    return;
  Target target = Target::of(op).value_or(Target());
  if (!target.gpu || !target.gpu->hasWgmma)
    return;
  SetVector<OpOperand *> tables;
  for (const ScaledBytes &bytes : all)
    tables.insert(&bytes.getTable());
  for (OpOperand *table : tables)
    alignInput(b, *table);
}

/// A product stores its results wherever they lie.
void alignFactors(ProductOp op) {
  if (!op.hasPureBufferSemantics())
    return;
  Builder b(op.getLoc(), op);
  alignInput(b, op.getInputMutable());
  for (OpOperand &weight : op.getWeightsMutable())
    alignInput(b, weight);
  alignBytes(b, op);
}

/// Replaces an operand that has a layout by a transposed view without one.
void dropLayout(Builder &b, OpOperand &operand, DenseI64ArrayAttr &layout) {
  if (layout)
    operand.set(
        applyLayout(b, operand.get(), std::exchange(layout, {}).asArrayRef()));
}

void alignOutput(Builder &b, OpOperand &output) {
  Aligner aligner(b, output.get());
  output.set(aligner.choose(/*isOutput=*/true));
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointAfter(output.getOwner());
  aligner.copyOut();
}

/// `output` is the attention's result, or its gradient.
void alignInputs(Builder &b, auto op, OpOperand &output) {
  auto &layouts = op.getProperties();
  dropLayout(b, op.getQueryMutable(), layouts.query_layout);
  dropLayout(b, op.getKeyMutable(), layouts.key_layout);
  dropLayout(b, op.getValueMutable(), layouts.value_layout);
  dropLayout(b, output, layouts.output_layout);

  for (OpOperand *input :
       {&op.getQueryMutable(), &op.getKeyMutable(), &op.getValueMutable()})
    alignInput(b, *input);
}

void alignAttention(AttentionOp op) {
  if (!op.hasPureBufferSemantics())
    return;
  Builder b(op.getLoc(), op);
  alignInputs(b, op, op.getDpsInitsMutable()[0]);
  alignBytes(b, op);
  alignOutput(b, op.getDpsInitsMutable()[0]);
}

void alignBackward(AttentionBackwardOp op) {
  if (!op.hasPureBufferSemantics())
    return;
  Builder b(op.getLoc(), op);
  for (auto [present, layout] :
       {std::pair(op.getQueryGradientMutable(), op.getQueryLayoutAttr()),
        {op.getKeyGradientMutable(), op.getKeyLayoutAttr()},
        {op.getValueGradientMutable(), op.getValueLayoutAttr()}})
    for (OpOperand &gradient : present) {
      dropLayout(b, gradient, layout);
      alignOutput(b, gradient);
    }
  alignInputs(b, op, op.getOutputGradientMutable());
  alignInput(b, op.getOutputGradientMutable());
}

struct AlignOperands : impl::AlignOperandsPassBase<AlignOperands> {
  void runOnOperation() override {
    getOperation().walk(alignFactors);
    getOperation().walk(alignAttention);
    getOperation().walk(alignBackward);
  }
};

} // namespace
} // namespace attn
