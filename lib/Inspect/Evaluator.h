// Works out a function's arithmetic on sizes, without compiling it.
#ifndef ATTN_INSPECT_EVALUATOR_H
#define ATTN_INSPECT_EVALUATOR_H

#include "dialect/AttnDialect.h"

#include <map>
#include <set>

namespace attn {

/// An argument's number, and one of its axes or else `kScalar`.
using Variable = std::pair<unsigned, int64_t>;
constexpr int64_t kScalar = -1;

/// Arguments keep their numbers from stage to stage, so one evaluator serves
/// them all. It may add dead ops. What depends on a tensor's data is unknown.
/// Buffers are taken to be dense and aligned, and the call to have one thread.
class Evaluator {
public:
  using Number = std::optional<int64_t>;

  Number get(Variable variable) const;
  void set(Variable variable, Number number);
  /// Gives a number to a value that is no argument.
  void bind(mlir::Value value, int64_t number);

  Number valueOf(mlir::OpFoldResult value);
  Number sizeOf(Extent extent);

  /// The variables that have no number, and that `value` depends on.
  std::set<Variable> findMissing(mlir::Value value);

  /// Visits the ops under `root` in order, without the branches not taken.
  void walkReached(mlir::Operation *root,
                   llvm::function_ref<void(mlir::Operation *)> visit);

private:
  Number compute(mlir::Value value);
  mlir::OpFoldResult fold(mlir::OpResult result);
  mlir::Attribute foldFloat(mlir::Value value);
  Number strideOf(Extent extent);
  Number look(Variable variable);

  std::map<Variable, int64_t> variables;
  llvm::DenseMap<mlir::Value, int64_t> bound;
  llvm::DenseMap<mlir::Value, Number> known;
  std::set<Variable> missing;
};

} // namespace attn

#endif // ATTN_INSPECT_EVALUATOR_H
