// What a load region reads for one tile, and by which way each read comes: in
// a staging area of shared memory, in a register, or from global memory at the
// moment of its use.

#ifndef ATTN_BACKEND_NVGPU_LOADS_LOADPLAN_H
#define ATTN_BACKEND_NVGPU_LOADS_LOADPLAN_H

#include "dialect/AttnDialect.h"
#include "lib/Backend/NVGPU/Layout.h"

namespace attn::nvgpu {

/// How an operand is cut into tiles.
struct TileCut {
  /// A tile's first column is a multiple of `columns`.
  int rows, columns;
  /// The operand's dimension that runs along a tile's rows.
  unsigned axis;
  /// The rows of a tile agree in all coordinates before this one.
  unsigned firstRowAxis;
};

/// One side of an arith.select.
struct Guard {
  mlir::Value condition;
  bool isTrue;

  bool operator==(const Guard &) const = default;
};

/// The part of a table that one row of the tile reads. It is staged as a dense
/// array.
struct StagedBox {
  /// It is written and read in whole chunks.
  int paddedBytes() const {
    return llvm::divideCeilSigned(bytes, chunkBytes) * chunkBytes;
  }

  /// `read` finds the element at `anchor` of the box for this `column`.
  ReadOp read;
  int column;
  llvm::SmallVector<int64_t> anchor, extents;
  /// A row needs the box only if all these hold.
  llvm::SmallVector<Guard> guards;
  int elementBytes, bytes;
  /// The bytes that one cp.async moves, if the table is dense and aligned; 0 if
  /// even then it cannot.
  int granule;
  /// Row r lies at `offset + r · pitch`. The pitch is 0 if all rows are alike.
  int offset, pitch;
  /// If the plan `isCopy`, the column at which the box starts.
  int firstColumn = 0;
};

struct LoadPlan {
  /// Stages what fits in `room` bytes. It emits nothing, and `op` may be on
  /// tensors.
  LoadPlan(LoadRegions op, unsigned operand, TileCut cut, int room = INT_MAX);

  /// Whether a value of the region is the same in all columns of a row.
  bool isUniform(mlir::Value value) const { return !varying.contains(value); }
  /// Null unless the column alone decides the value.
  mlir::Attribute constantAt(mlir::Value value, int column) const;
  /// The arm of a select that the column decides on, or else the value itself.
  mlir::Value skipSelects(mlir::Value value, int column) const;

  /// For each column, a read's element in a box, or its number in `held`.
  struct Source {
    std::optional<size_t> box;
    llvm::SmallVector<int> elements;
  };

  mutable LoadRegions op;
  unsigned operand;
  mlir::Region *region;
  TileCut cut;
  /// Whether a tile has whole rows. `cut.columns` is then their width.
  bool hasWholeRows;
  llvm::DenseSet<mlir::Value> varying;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Attribute, 0>> constants;
  /// The sides of selects that every use of a value lies behind.
  llvm::DenseMap<mlir::Value, llvm::SmallVector<Guard>> guards;
  /// A read without a source goes to global memory.
  llvm::DenseMap<mlir::Operation *, Source> sources;
  llvm::SmallVector<StagedBox, 2> boxes;
  /// The reads, each at a column, that a thread keeps in registers.
  llvm::SmallVector<std::pair<ReadOp, int>> held;
  /// A multiple of 16.
  int stagingBytes = 0;
  /// Whether a row is just its boxes side by side, as it is for pages, a list
  /// of keys or joined caches. It can then do without the staging area.
  bool isCopy = false;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_LOADS_LOADPLAN_H
