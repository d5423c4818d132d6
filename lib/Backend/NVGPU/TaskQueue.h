// How the blocks of a Hopper kernel come by their tasks.

#ifndef ATTN_BACKEND_NVGPU_TASKQUEUE_H
#define ATTN_BACKEND_NVGPU_TASKQUEUE_H

#include "lib/Backend/NVGPU/Ring.h"

namespace attn::nvgpu {

/// Each block starts with the task of its own number. A persistent one then
/// takes every `blocks`-th task if all are equally long, and otherwise the next
/// that a counter names. Tasks come longest first, so the blocks end together.
class TaskQueue {
public:
  /// Emits the host's part before the launch.
  TaskQueue(Expr tasks, bool isPersistent, bool areEven);
  /// Emits the host's part after the launch.
  void release() const;

  Expr getBlocks() const { return blocks; }
  bool hasCounter() const { return memory != nullptr; }

  /// Emits one warp's loop over its block's tasks. One warp `draws` from the
  /// counter, and tells the others through `ring`.
  void forEach(const Ring &ring, Expr draws, const Carried &variables,
               llvm::function_ref<void(Expr task)> body) const;

private:
  Expr draw(const Ring &ring, Expr turn) const;

  Expr tasks, blocks;
  bool isPersistent;
  /// The counter, as the runtime and as the kernel know it.
  mlir::Value memory;
  Expr address;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_TASKQUEUE_H
