// Which ops a pass may change.

#ifndef ATTN_EMIT_SCOPE_H
#define ATTN_EMIT_SCOPE_H

#include "dialect/Marks.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn {

/// In a standalone module, every op. In someone else's, the attn ops, what is
/// inside them, the queries of their results' sizes, and whatever the pass has
/// created since it made the scope.
class Scope {
public:
  explicit Scope(mlir::ModuleOp module);

  mlir::ModuleOp getModule() const { return module; }
  bool isStandalone() const { return module->hasAttr(kStandaloneAttr); }
  bool contains(mlir::Operation *op) const { return !foreign.contains(op); }

  /// The ops in scope, each after those inside it.
  llvm::SmallVector<mlir::Operation *> getOps() const;

  /// Erases the dead ops in scope, and the others that the pass left unused.
  void eraseUnused();

private:
  mlir::ModuleOp module;
  /// The ops out of scope, and whether each had a use at the start.
  llvm::DenseMap<mlir::Operation *, bool> foreign;
};

/// Whether anything in `op` works on memrefs, and so is past the graph level.
bool usesBuffers(mlir::Operation *op);

} // namespace attn

#endif // ATTN_EMIT_SCOPE_H
