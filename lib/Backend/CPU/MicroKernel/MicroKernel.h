// The instructions that multiply one block of a product.
//
// All take the same operands: on the left, rows of words; on the right, one
// vector of columns for each word. They differ in how many rows and words they
// take at once, and in where the sums end up.

#ifndef ATTN_BACKEND_CPU_MICROKERNEL_MICROKERNEL_H
#define ATTN_BACKEND_CPU_MICROKERNEL_MICROKERNEL_H

#include "lib/Backend/CPU/MicroKernel/WordFormat.h"
#include "lib/Backend/CPU/RegisterTile.h"
#include "lib/Backend/CPU/Simd.h"

namespace attn::cpu {

/// Where a word or a vector of them lies.
struct Place {
  /// So many elements further along the last dimension.
  Place after(int64_t elements) const;

  Buffer buffer;
  llvm::SmallVector<Term, 3> indices;
  /// The buffer's elements from here to the next row, or on the right of a
  /// product to the next word.
  Term pitch = 0;
};

/// `rows` by `vectors` sums over the words from `begin` to `end`.
struct BlockProduct {
  int64_t rows, vectors;
  Expr begin, end;
  std::function<Place(int64_t row, Expr word)> left;
  std::function<Place(int64_t vector, Expr word)> right;
  /// Runs once for each word, if it is there.
  std::function<void(Expr word)> prefetch = nullptr;
  /// Replaces the load from `right`, except on a matrix unit.
  std::function<Expr(int64_t vector, Expr word)> loadRight = nullptr;
};

using LocateSums = llvm::function_ref<Place(int64_t row, int64_t vector)>;

class MicroKernel {
public:
  /// The fastest for two factors of `element` type.
  static MicroKernel choose(const Simd &simd, mlir::Type element);
  /// Plain multiply-adds on words of `element`, which are widened in registers.
  static MicroKernel widening(const Simd &simd, mlir::Type element);

  /// f32 on AMX. The factors are laid out as Parts.h says.
  static MicroKernel inParts(const Simd &simd, mlir::Type f32);

  /// A matrix instruction takes several rows and words at once. A block's rows
  /// are a multiple of `stepRows()`, the words of a row on the left adjoin, and
  /// both factors have zeros from the block's end up to a whole step.
  bool isMatrixUnit() const { return stepWords() > 1; }
  int64_t stepRows() const { return stepWords(); }
  int64_t stepWords() const;
  int64_t stepElements() const { return stepWords() * format.elements(); }
  /// The sums are in AMX's tiles, which only memory can take them from.
  bool usesTiles() const { return instruction == Instruction::Tdp; }
  bool usesParts() const { return usesTiles() && format.elements() == 1; }

  /// Not for tiles.
  RegisterTile multiply(const BlockProduct &product) const;
  /// Stores the sums, with what was there added if the i1 `adds` holds.
  void multiplyInto(const BlockProduct &product, LocateSums sums,
                    Expr adds) const;
  /// `sum` plus the products of the words' elements, lane by lane.
  Expr multiplyAdd(Expr left, Expr right, Expr sum) const;

  WordFormat format;

private:
  enum class Instruction : uint8_t { Fma, Vdpbf16ps, Bfmmla, Tdp };

  MicroKernel(Instruction instruction, const Simd &simd, mlir::Type element)
      : format(element), instruction(instruction), lanes(simd.lanes) {}

  Instruction instruction;
  int64_t lanes;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_MICROKERNEL_MICROKERNEL_H
