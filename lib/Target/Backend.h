// All that the passes for every target know of one: what fuses, how work is cut
// into tasks, and which passes lower those.

#ifndef ATTN_TARGET_BACKEND_H
#define ATTN_TARGET_BACKEND_H

#include "lib/Emit/Expr.h"
#include "lib/Target/Choices.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassManager.h"

namespace attn {

/// The facts about one attention that a schedule depends on.
struct Problem {
  mlir::Type elementType;
  /// Either may be ShapedType::kDynamic, if `checkWidth` allows it.
  int64_t keyWidth = 0, valueWidth = 0;
  bool hasScore = false, hasMask = false;
  /// The schedule is for calls with few queries.
  bool decode = false;
  /// The highest rank of Q, K and V.
  int64_t rank = 4;
  bool paged = false;
  /// Which of Q, K and V have a load region.
  std::array<bool, 3> isComputed = {};
  bool valueInKey = false;
  /// The attention itself, if there is one.
  AttentionOp op;
  /// A tile has several heads or pages, a region reads a matrix, or there is a
  /// reduction or a weight region.
  bool needsRegisters = false;
  /// One for each segment of Q and K.
  unsigned products = 1;
  bool hasLongRegion = false;
  /// The schedule is for the backward pass.
  bool backward = false;
  /// There, a task owns queries rather than keys, and adds to this many `sums`.
  bool streamsKeys = false;
  unsigned sums = 0;
};

struct RecurrenceKind;

/// How a recurrence is cut.
struct ChunkShape {
  /// Positions in a chunk.
  unsigned chunk = 0;
  /// How many tasks share the columns of one state.
  int64_t slices = 1;
};

/// What the tasks of a parallel loop should be like. Nothing here depends on
/// the number of threads, so neither does a result.
struct Tasks {
  /// A task without a tile costs no more than a loop's iteration, and
  /// neighbours share their loads. It then takes one element, rather than whole
  /// rows.
  bool areLight;
  /// A loop has at most 2³⁰ tasks, and 64-bit division is slow.
  bool countIn32Bits;
  /// So many tiles run at once that hundreds of queries may leave room.
  bool outnumberQueryTiles;
  /// The side of the square of elements that one task of a check searches.
  int64_t searchTile;
  /// A recurrence is cut into segments until it has this many tasks, but into
  /// none that is shorter than this.
  int64_t recurrenceTasks, shortestSegment;
  /// A light task sums both dK and dV if a row of K and one of V fit in this.
  int64_t gradientBytes = 0;
};

/// The functions of lib/Runtime that host code calls.
struct Launcher {
  /// How many tasks run at once.
  llvm::StringRef countThreads;
  /// For temporaries.
  llvm::StringRef allocate, release;
  /// Copies a constant to where tasks can read it; empty if they can anyway.
  llvm::StringRef upload;
};

class Backend {
public:
  /// That of the target of the module around `op`. Null after an error.
  static std::unique_ptr<Backend> of(mlir::Operation *op);
  virtual ~Backend() = default;

  const Target &getTarget() const { return target; }

  // What fuses.

  /// Refuses a width, perhaps dynamic, that the key loops cannot take for the
  /// operand of this name.
  virtual llvm::Error checkWidth(llvm::StringRef operand,
                                 int64_t width) const = 0;
  /// Nothing, if there is no kernel for such a recurrence.
  virtual std::optional<ChunkShape>
  chooseChunks(const RecurrenceKind &kind) const = 0;
  /// Whether a product can rotate heads of this width as it stores them.
  virtual bool canRotate(int64_t headWidth) const = 0;
  /// Whether a product takes factors of two types.
  virtual bool mixesFactorTypes() const = 0;
  /// Whether a product reads a transposed input where it lies.
  virtual bool canTransposeInput() const = 0;
  /// Whether a product can store heads of this width in a cache.
  virtual bool canAppend(int64_t headWidth) const = 0;
  /// Whether the kernel of `op` could compute this operand by a load region.
  virtual bool canCompute(LoadRegions op, unsigned operand) const = 0;
  /// Whether these weights are going to be laid out at compile time.
  virtual bool packsWeights(mlir::Value weights) const = 0;

  // How work is cut.

  virtual Tasks getTasks() const = 0;
  /// The default. The back end's lowering checks the one that it is handed.
  virtual ScheduleAttr chooseSchedule(const Problem &problem) const = 0;
  /// A schedule's rivals, of which the lowering may still refuse some.
  virtual Choices listChoices(ScheduleAttr schedule, bool decode) const = 0;
  /// The most queries with which a call takes the decode schedule.
  virtual int64_t mostDecodedQueries(ScheduleAttr decode) const = 0;
  /// Into how many shares the keys are cut, where `tiles` of queries alone
  /// would leave part of the machine idle.
  virtual Expr countSplits(Expr tiles, Expr keys,
                           ScheduleAttr schedule) const = 0;
  /// Replaces the linalg ops of host code, which are on buffers, by tasks.
  virtual mlir::LogicalResult distribute(mlir::func::FuncOp function,
                                         bool vectorize) const = 0;

  // The back end's own passes, in the order in which Pipelines.cpp adds them.

  /// On the tensors of fused ops.
  virtual void addTensorPasses(mlir::OpPassManager &) const {}
  /// On their buffers, before tiling.
  virtual void addBufferPasses(mlir::OpPassManager &) const {}
  /// On tiles, while they may still ask for temporaries.
  virtual void addTilePasses(mlir::OpPassManager &) const {}
  /// On parallel loops, once all work is in them and all memory is planned.
  virtual void addLoopPasses(mlir::OpPassManager &) const {}
  /// Leaves host code that starts the tasks through the runtime.
  virtual void addLaunchPasses(mlir::OpPassManager &pm) const = 0;
  virtual Launcher getLauncher() const = 0;

protected:
  explicit Backend(Target target) : target(std::move(target)) {}

private:
  Target target;
};

/// Knows the back ends. `registerDialects` attaches it to the attn dialect.
struct BackendFactory : mlir::DialectInterface::Base<BackendFactory> {
  explicit BackendFactory(mlir::Dialect *dialect) : Base(dialect) {}

  virtual std::unique_ptr<Backend> create(Target target) const = 0;
};

/// The choice of one field's value.
std::vector<std::string> choiceOf(llvm::StringRef field, unsigned present,
                                  llvm::ArrayRef<unsigned> values);

} // namespace attn

#endif // ATTN_TARGET_BACKEND_H
