// How the `dots` key loop reads the current tile of K or of V.

#ifndef ATTN_BACKEND_CPU_ATTENTION_TILEROWS_H
#define ATTN_BACKEND_CPU_ATTENTION_TILEROWS_H

#include "lib/Backend/CPU/Attention/ComputedRows.h"

namespace attn::cpu {

/// The most vectors, up to `most`, that divide every segment.
int64_t chooseRun(llvm::ArrayRef<Segment> segments, int64_t lanes,
                  int64_t most);

/// Loads `vectorsPerLoad` vectors of f32 from one key's row, starting `skip`
/// columns after `column`, which is a multiple of `multiple`.
using RowLoader =
    std::function<Exprs(Expr column, int64_t multiple, int64_t skip)>;

/// One of the ways in which a tile is read.
struct TileReader {
  /// How many times a turn of a product loads `vectors` vectors.
  int64_t fitTurn(int64_t vectors) const;

  std::function<RowLoader(Expr slot)> rowAt;
  /// The stored bits that a vector comes from.
  int64_t vectorBits;
  /// The rows that should share each load.
  int64_t blockRows;
  bool isComputed = false;
  /// [slot]: what the loads lack, if anything. K's is there after `rowAt`.
  std::optional<Buffer> factors;
  /// If products take pairs of bf16: loads those as one vector of words.
  std::function<RowLoader(Expr slot)> wordsAt = nullptr;
};

/// Rows of whole vectors. They are read or computed where they lie, if they are
/// such rows there and contiguous. Others are copied first.
///
/// Vectors are loaded in pairs where two neighbours share a word, as in bf16 or
/// with 4 bits. One has the even elements and one the odd ones, so no element
/// changes lanes. Q and the output are kept in that order too.
class TileRows {
public:
  TileRows(const Task &task, unsigned operand, int64_t slots,
           llvm::ArrayRef<Segment> segments);

  /// Says where a stored row is.
  void setRow(Expr slot, Expr offset) const;
  /// Prepares the tile, and emits `body` for each way to read it.
  void read(const Keys &keys,
            llvm::function_ref<void(const TileReader &)> body) const;
  /// The tile that `read` has copied. It does so for a K that holds V.
  TileReader readCopy() const;
  bool holdsValues() const;
  /// Whether one instruction multiplies both elements of a stored word.
  bool multipliesPairs() const;

  /// Puts a row of f32 into the order of the loads, or back.
  void unzip(const Buffer &buffer, Expr row) const;
  void zip(const Buffer &buffer, Expr row) const;

  int64_t vectorsPerLoad = 1;
  /// The elements of a row, with zeros up to a whole vector.
  Expr pitch;

private:
  void reorder(const Buffer &buffer, Expr row,
               llvm::function_ref<int64_t(int64_t)> source) const;
  void copyStored() const;
  TileReader readStored() const;
  Exprs compute(const ComputedRows &rows, const LoadLine &line, Expr column,
                int64_t multiple, int64_t skip) const;
  void copyComputed(const ComputedRows &rows, const Keys &keys) const;
  TileReader readComputed(const Keys &keys) const;

  const Task &task;
  Builder &b;
  unsigned operand;
  const Matrix &matrix;
  std::optional<ComputedRows> computed;
  int64_t lanes, slots;
  Buffer copy;
  /// Of a stored matrix: [slot], and the matrix or its copy.
  Buffer offsets, memory;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_TILEROWS_H
