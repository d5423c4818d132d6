// Which thread holds which element, and where shared memory keeps it. The
// functions take plain integers as well as Exprs, so they are tested without
// any IR.

#ifndef ATTN_BACKEND_NVGPU_LAYOUT_H
#define ATTN_BACKEND_NVGPU_LAYOUT_H

namespace attn::nvgpu {

constexpr int warpSize = 32;

/// What one cp.async copies, and one row of an ldmatrix.
constexpr int chunkBytes = 16;

constexpr int tensorMapBytes = 128, tensorMapAlignment = 64;

/// The largest distance between two rows of an operand, in elements. Kernels
/// find a row with one 32-bit multiplication.
constexpr int maxRowStride = (1 << 30) - 1;

/// A width in whole blocks of 16 columns.
constexpr int padded(int width) { return (width + 15) / 16 * 16; }

template <typename Int>
struct Position {
  Int row, column;
};

/// How mma.sync and wgmma spread an accumulator over a warp. The matrix is cut
/// into blocks of 16 × 8. In each, lane l holds two neighbouring columns of two
/// rows, in four registers:
///
///             column 2·(l%4)   column 2·(l%4) + 1
///   row l/4         r0                r1
///   row l/4 + 8     r2                r3
///
/// So a thread sees a small dense matrix of its own, `rows` by `columns`, and
/// shares each of its rows with only three other lanes. Two blocks side by side
/// are also just how an A operand is laid out, which is why the weights go from
/// one product to the next without leaving their registers.
struct FragmentLayout {
  /// Of the thread's own matrix.
  int rows = 0, columns = 0;

  static constexpr FragmentLayout forMatrix(int rows, int columns) {
    return {rows / 8, columns / 4};
  }

  constexpr int size() const { return rows * columns; }

  constexpr int registerOf(int row, int column) const {
    int block = row / 2 * (columns / 2) + column / 2;
    return 4 * block + 2 * (row % 2) + column % 2;
  }

  /// An element lies at the sum of its lane's origin and its own offset.
  template <typename Int>
  static Position<Int> originOf(Int lane) {
    return {lane / 4, lane % 4 * 2};
  }
  static constexpr int rowOffset(int row) { return 8 * row; }
  static constexpr int columnOffset(int column) {
    return column / 2 * 8 + column % 2;
  }
};

/// A matrix in shared memory, in the 128-byte swizzle that TMA and wgmma know.
///
/// It is cut into panels 128 bytes wide, stored one after the other. A panel's
/// row covers all 32 banks, so a column of it would fall into the same four.
/// Chunk c of row r is therefore stored as chunk c ^ (r % 8): any eight rows of
/// one column of chunks, which is what ldmatrix reads, then cover every bank.
struct SwizzledLayout {
  static constexpr int panelBytes = 128;
  static constexpr int chunksInPanel = panelBytes / chunkBytes;
  /// The pattern repeats after this many rows.
  static constexpr int period = 8;

  int rows = 0, rowBytes = 0;

  constexpr int panels() const {
    return (rowBytes + panelBytes - 1) / panelBytes;
  }
  constexpr int panelSize() const { return rows * panelBytes; }
  constexpr int size() const { return panels() * panelSize(); }

  /// The byte offset of the chunk at `lane`, which lies in the first panel,
  /// moved by `step`. The step's row is a multiple of the period and its column
  /// shares no bit with the lane's. Most of the step is then a constant that
  /// the instruction adds for free.
  template <typename Int>
  Int offsetOf(Position<Int> lane, Position<int> step) const {
    Int swizzled = lane.row * panelBytes +
                   (lane.column ^ (lane.row % period)) * chunkBytes;
    return (swizzled ^ (step.column % chunksInPanel * chunkBytes)) +
           (step.row * panelBytes + step.column / chunksInPanel * panelSize());
  }
};

/// The chunk that a lane points ldmatrix at, to read 16 rows of two chunks as
/// an A operand or, transposed, as B operands.
template <typename Int>
Position<Int> rowsFirstChunk(Int lane) {
  return {lane % 16, lane / 16};
}

/// The same to read them as two B operands, each in adjacent registers.
template <typename Int>
Position<Int> columnsFirstChunk(Int lane) {
  return {lane % 8 + lane / 16 * 8, lane / 8 % 2};
}

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_LAYOUT_H
