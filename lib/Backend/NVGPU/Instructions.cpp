#include "lib/Backend/NVGPU/Instructions.h"

#include "lib/Backend/NVGPU/Layout.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

Value wholeWarp(Builder &b) { return i32Constant(b, -1); }

Type pointerType(Builder &b, NVVM::NVVMMemorySpace space) {
  return LLVM::LLVMPointerType::get(b.getContext(),
                                    static_cast<unsigned>(space));
}

Expr shuffle(NVVM::ShflKind kind, Expr value, Term lane) {
  Builder &b = value.builder();
  return {b, NVVM::ShflOp::create(b, value.type(), wholeWarp(b), value,
                                  lane.materialize(b, b.getI32Type()),
                                  i32Constant(b, warpSize - 1), kind, {})};
}

Type fourOf(Type type) {
  return LLVM::LLVMStructType::getLiteral(type.getContext(),
                                          {type, type, type, type});
}

Exprs unpackFour(Builder &b, Value packed) {
  Exprs values;
  for (int64_t i = 0; i < 4; ++i)
    values.emplace_back(b, LLVM::ExtractValueOp::create(b, packed, i));
  return values;
}

Expr vectorOf(ArrayRef<Expr> values) {
  Builder &b = values.front().builder();
  auto type = VectorType::get(std::ssize(values), values.front().type());
  return {b, vector::FromElementsOp::create(b, type, unwrap(values))};
}

} // namespace

Expr blockIndex(Builder &b) {
  return Expr(b, gpu::BlockIdOp::create(b, gpu::Dimension::x)).toI32();
}

Expr threadIndex(Builder &b) {
  return Expr(b, gpu::ThreadIdOp::create(b, gpu::Dimension::x)).toI32();
}

Expr shuffleXor(Expr value, int laneMask) {
  return shuffle(NVVM::ShflKind::bfly, value, laneMask);
}

Expr readLane(Expr value, Expr lane) {
  if (!value.type().isInteger(64))
    return shuffle(NVVM::ShflKind::idx, value, lane);
  auto half = [&](int shift) {
    Expr bits = shuffle(NVVM::ShflKind::idx, (value >> shift).toI32(), lane);
    return (bits.toI64() & UINT32_MAX) << shift;
  };
  Expr low = half(0);
  return low | half(32);
}

Expr uniform(Expr value) { return shuffle(NVVM::ShflKind::idx, value, 0); }

Expr anyLane(Expr condition) {
  Builder &b = condition.builder();
  return {b, NVVM::VoteSyncOp::create(b, b.getI1Type(), wholeWarp(b), condition,
                                      NVVM::VoteSyncKind::any)};
}

Expr unhoistable(Expr value) { return shuffleXor(value, 0); }

Expr electOne(Builder &b) {
  return {b, NVVM::ElectSyncOp::create(b, b.getI1Type(), Value())};
}

void syncWarp(Builder &b) { NVVM::SyncWarpOp::create(b, wholeWarp(b)); }
void syncBlock(Builder &b) { gpu::BarrierOp::create(b); }

Expr sharedPointer(Expr byteOffset) {
  Builder &b = byteOffset.builder();
  Value base = LLVM::AddressOfOp::create(
      b, pointerType(b, NVVM::NVVMMemorySpace::Shared), sharedMemoryName);
  return advance({b, base}, byteOffset);
}

Expr sharedAddress(Expr byteOffset) {
  Builder &b = byteOffset.builder();
  return {b, LLVM::PtrToIntOp::create(b, b.getI32Type(),
                                      sharedPointer(byteOffset).value())};
}

Type storageOf(Type type) {
  if (type.isIndex() || type.isInteger(1))
    return IntegerType::get(type.getContext(), type.isIndex() ? 64 : 8);
  return type;
}

Expr addressOf(const Strided &memory) {
  Builder &b = memory.offset.builder();
  return {b, memref::ExtractAlignedPointerAsIndexOp::create(b, memory.base)};
}

Expr globalPointerAt(Expr address) {
  Builder &b = address.builder();
  return {b, LLVM::IntToPtrOp::create(
                 b, pointerType(b, NVVM::NVVMMemorySpace::Global),
                 address.value())};
}

Expr globalPointer(const Strided &memory, Expr elementOffset) {
  Builder &b = elementOffset.builder();
  Value base = globalPointerAt(addressOf(memory).toI64());
  return {b,
          LLVM::GEPOp::create(b, base.getType(), storageOf(memory.elementType),
                              base, ValueRange(elementOffset.toI64().value()))};
}

Expr advance(Expr pointer, Term bytes) {
  Builder &b = pointer.builder();
  Value offset = bytes.materialize(b, b.getI32Type());
  return {b, LLVM::GEPOp::create(b, pointer.type(), b.getI8Type(), pointer,
                                 ValueRange(offset))};
}

Expr load(Expr pointer, Type type) {
  Builder &b = pointer.builder();
  return {b, LLVM::LoadOp::create(b, type, pointer.value())};
}

Exprs load(Expr pointer, Type type, int count) {
  Builder &b = pointer.builder();
  Value all = LLVM::LoadOp::create(
      b, VectorType::get(count, type), pointer.value(),
      /*alignment=*/count * type.getIntOrFloatBitWidth() / 8);
  return wrap(b, vector::ToElementsOp::create(b, all).getResults());
}

void store(Expr pointer, ArrayRef<Expr> values) {
  unsigned bytes = values.size() * values[0].type().getIntOrFloatBitWidth() / 8;
  Expr stored = values.size() == 1 ? values[0] : vectorOf(values);
  LLVM::StoreOp::create(pointer.builder(), stored.value(), pointer.value(),
                        /*alignment=*/bytes);
}

Expr fetchAndIncrement(Expr address) {
  Builder &b = address.builder();
  Value pointer = globalPointerAt(address);
  return {b, LLVM::AtomicRMWOp::create(b, LLVM::AtomicBinOp::add, pointer,
                                       i32Constant(b, 1),
                                       LLVM::AtomicOrdering::monotonic)};
}

void fenceAsyncProxy(Builder &b) {
  NVVM::FenceProxyOp::create(
      b, NVVM::ProxyKind::async_shared,
      b.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

void copyChunkAsync(Expr shared, Expr global, Expr bytes) {
  copyAsync(shared, global, chunkBytes, bytes);
}

void copyAsync(Expr shared, Expr global, int size, Expr bytes) {
  using Cache = NVVM::LoadCacheModifierKind;
  NVVM::CpAsyncOp::create(shared.builder(), shared, global, size,
                          size == chunkBytes ? Cache::CG : Cache::CA,
                          bytes.asConstant() == size ? Value() : bytes.value());
}

void commitCopies(Builder &b) { NVVM::CpAsyncCommitGroupOp::create(b); }

void waitForCopies(Builder &b, int pending) {
  NVVM::CpAsyncWaitGroupOp::create(b, static_cast<uint32_t>(pending));
}

Exprs loadMatrices(Expr shared, bool transposed) {
  Builder &b = shared.builder();
  return unpackFour(
      b, NVVM::LdMatrixOp::create(b, fourOf(b.getI32Type()), shared, 4,
                                  transposed ? NVVM::MMALayout::col
                                             : NVVM::MMALayout::row,
                                  b.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8),
                                  NVVM::LdStMatrixEltType::B16));
}

Expr bitcast(Expr value, Type type) {
  Builder &b = value.builder();
  return {b, b.createOrFold<LLVM::BitcastOp>(type, value.value())};
}

Expr packPair(Expr low, Expr high, Type type) {
  return bitcast(vectorOf({low, high}).to(type), low.builder().getI32Type());
}

Expr halfOf(Expr pair, int which, Type type) {
  Builder &b = pair.builder();
  // LLVM would widen the high half of bf16 in two instructions.
  if (type.isBF16())
    return bitcast(which ? pair & ~0xffff : pair << 16, b.getF32Type());
  return bitcast((pair >> 16 * which).to(b.getI16Type()), type);
}

Expr keepFinite(Expr numbers, Type type) {
  if (type.isF32())
    return select(magnitude(numbers) < INFINITY, numbers, 0);
  // Only an exponent of all ones carries into the sign.
  constexpr int both = 0x10001;
  int unit = type.isF16() ? 1 << 10 : 1 << 7;
  Expr carries = (numbers & (0x8000 - unit) * both) + unit * both;
  return numbers & (((carries >> 15) & both) * 0xffff ^ -1);
}

Expr permuteBytes(Expr low, Expr high, int choice) {
  Builder &b = low.builder();
  return {b, NVVM::PermuteOp::create(b, low.type(), low, high, low.like(choice),
                                     NVVM::PermuteMode::DEFAULT)};
}

Expr magnitude(Expr value) {
  return {value.builder(),
          math::AbsFOp::create(value.builder(), value.value())};
}

Expr roundToTf32(Expr value) {
  Builder &b = value.builder();
  return {b, NVVM::ConvertFloatToTF32Op::create(b, b.getI32Type(), value,
                                                NVVM::FPRoundingMode::RNA)};
}

Exprs mmaSync(Type type, ArrayRef<Expr> lhs, ArrayRef<Expr> rhs,
              ArrayRef<Expr> sum) {
  Builder &b = sum.front().builder();
  auto ptxType =
      b.getAttr<NVVM::MMATypesAttr>(type.isF32()   ? NVVM::MMATypes::tf32
                                    : type.isF16() ? NVVM::MMATypes::f16
                                                   : NVVM::MMATypes::bf16);
  Type registerType =
      type.isF16() ? VectorType::get(2, type) : Type(b.getI32Type());
  auto registers = [&](ArrayRef<Expr> operand) {
    return llvm::map_to_vector(
        operand, [&](Expr r) { return bitcast(r, registerType).value(); });
  };
  SmallVector<Value> lhsRegisters = registers(lhs);
  SmallVector<Value> rhsRegisters = registers(rhs);
  return unpackFour(
      b, NVVM::MmaOp::create(
             b, fourOf(b.getF32Type()),
             b.getAttr<NVVM::MMAShapeAttr>(16, 8, type.isF32() ? 8 : 16),
             nullptr, nullptr, NVVM::MMALayout::row, NVVM::MMALayout::col,
             ptxType, ptxType, lhsRegisters, rhsRegisters, unwrap(sum)));
}

} // namespace attn::nvgpu
