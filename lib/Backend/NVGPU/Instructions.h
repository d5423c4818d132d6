// The PTX instructions that the key loops use, as functions on Exprs. Matrix
// operands are i32 registers, whatever they hold.

#ifndef ATTN_BACKEND_NVGPU_INSTRUCTIONS_H
#define ATTN_BACKEND_NVGPU_INSTRUCTIONS_H

#include "lib/Backend/Shared/Operands.h"

namespace attn::nvgpu {

/// The gpu.module's symbol for dynamic shared memory.
constexpr llvm::StringLiteral sharedMemoryName = "attn_shared";

// Threads

Expr blockIndex(Builder &b);
Expr threadIndex(Builder &b);
Expr shuffleXor(Expr value, int laneMask);
/// The value, of 32 bits or an i64, that another lane has.
Expr readLane(Expr value, Expr lane);
/// Lane 0's value. It tells ptxas that the whole warp has the same one.
Expr uniform(Expr value);
Expr anyLane(Expr condition);
/// The value itself, by way of a shuffle. What is computed from it stays in its
/// loop, where LLVM would hoist it and so tie up a register for each result.
Expr unhoistable(Expr value);
/// True in exactly one lane.
Expr electOne(Builder &b);
void syncWarp(Builder &b);
void syncBlock(Builder &b);

// Memory

Expr sharedPointer(Expr byteOffset);
/// That pointer as an i32.
Expr sharedAddress(Expr byteOffset);
/// A boolean is a byte in memory, and an index an i64.
mlir::Type storageOf(mlir::Type type);
/// The address of the allocation, as an index.
Expr addressOf(const Strided &memory);
/// For an i64.
Expr globalPointerAt(Expr address);
Expr globalPointer(const Strided &memory, Expr elementOffset);
/// The same for coordinates, as `Strided::offsetOf` takes them.
inline Expr elementPointer(const Strided &memory, llvm::ArrayRef<Expr> at) {
  return globalPointer(memory, memory.offsetOf(at));
}
Expr advance(Expr pointer, Term bytes);
Expr load(Expr pointer, mlir::Type type);
/// Loads neighbours in one aligned access.
Exprs load(Expr pointer, mlir::Type type, int count);
/// Stores the values side by side, in one aligned access.
void store(Expr pointer, llvm::ArrayRef<Expr> values);

/// Adds 1 to the i32 at a global address, and returns what it held.
Expr fetchAndIncrement(Expr address);
/// Lets TMA and wgmma see this thread's writes to shared memory.
void fenceAsyncProxy(Builder &b);

/// Starts to copy `bytes` of a chunk and to fill the rest of it with zeros.
void copyChunkAsync(Expr shared, Expr global, Expr bytes);
/// The same for a `size` of 4, 8 or 16 bytes.
void copyAsync(Expr shared, Expr global, int size, Expr bytes);
void commitCopies(Builder &b);
/// Waits until at most `pending` of this thread's groups are unfinished.
void waitForCopies(Builder &b, int pending);

// Tensor cores

/// Four 8 × 8 matrices of 16-bit elements; each lane points at one row.
Exprs loadMatrices(Expr shared, bool transposed = false);
/// Rounds two f32 values to a 16-bit type, in one register.
Expr packPair(Expr low, Expr high, mlir::Type type);
/// The low (0) or the high (1) 16 bits of a register; bf16 comes as f32.
Expr halfOf(Expr pair, int which, mlir::Type type);
/// A register of `type`'s numbers, with 0 for each that is not finite.
Expr keepFinite(Expr numbers, mlir::Type type);
/// Each hex digit of `choice` picks a byte: 0 to 3 of `low`, or 4 to 7 of
/// `high`.
Expr permuteBytes(Expr low, Expr high, int choice);
Expr magnitude(Expr value);
Expr roundToTf32(Expr value);
Expr bitcast(Expr value, mlir::Type type);
/// sum + lhs · rhs for one block of 16 × 8, over 32 bytes of each row. A `type`
/// of f32 means tf32.
Exprs mmaSync(mlir::Type type, llvm::ArrayRef<Expr> lhs,
              llvm::ArrayRef<Expr> rhs, llvm::ArrayRef<Expr> sum);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_INSTRUCTIONS_H
