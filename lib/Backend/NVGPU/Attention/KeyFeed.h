// How tiles of Q, K and V reach shared memory in the mma.sync key loop.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_KEYFEED_H
#define ATTN_BACKEND_NVGPU_ATTENTION_KEYFEED_H

#include "lib/Backend/NVGPU/Loads/ComputedTile.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/Shared/Operands.h"

namespace attn::nvgpu {

/// Each step of the loop calls the four functions in their order here. The rows
/// of a staged table come one step ahead, in one of the feed's groups of
/// copies.
class KeyFeed {
public:
  /// The block's shared memory is free from `staging` on.
  static std::unique_ptr<KeyFeed> create(PartialOp op, const Chip &chip,
                                         const Operands &operands, int staging,
                                         bool stagesRows);
  /// The end of what the feed then uses.
  static int measure(PartialOp op, const Chip &chip, int staging);
  virtual ~KeyFeed() = default;

  /// Comes first. Q's copies join the first group.
  void requestQueries();
  virtual void start() = 0;
  /// Returns once Q and the first tile of K have arrived.
  virtual void waitForOldestTile() = 0;

  virtual SharedTile awaitKeys(Expr step) = 0;
  /// Returns once the staged rows of this step have arrived.
  virtual void afterScores(Expr step) = 0;
  /// Those of the next step have been requested.
  virtual void afterTerms(Expr) {}
  virtual SharedTile awaitValues(Expr step) = 0;

  SharedTile queries() const { return {shape.queries(), steps.like(0), type}; }
  Carried carried() { return {keys.held, values.held}; }

protected:
  KeyFeed(PartialOp op, const Chip &chip, const Operands &operands, int staging,
          bool stagesRows);

  /// K or V.
  struct Source {
    const Strided &memory;
    Expr (Operands::*rowOffset)(Expr key) const;
    SwizzledLayout layout;
    int offset, stageBytes;
    /// Its load region, by whether that only copies.
    std::optional<ComputedTile> gathered, computed;
    int staging = 0;
    ComputedTile::Held held;
  };

  /// Commits one group of copies, which is empty past the last step.
  void request(Source &source, Expr step);
  /// Turns what has arrived into the tile, if the operand is computed.
  void convert(const Source &source, Expr step);
  void waitAndMeet(int pending);
  SharedTile tileOf(const Source &source, Expr step) const;

  Builder &b;
  PartialOp op;
  TileShape shape;
  const Operands &operands;
  mlir::Type type;
  Expr steps;
  Source keys, values;
  bool stagesRows;

private:
  Exprs locate(const Source &source, const KeyTile &range, Expr row) const;

  int sharedBytes;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_KEYFEED_H
