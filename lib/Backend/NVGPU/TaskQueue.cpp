#include "lib/Backend/NVGPU/TaskQueue.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Host/RuntimeCalls.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {

/// Tasks are counted in 32 bits. The launch refuses more blocks than this.
static constexpr int maxTasks = 1 << 30;

TaskQueue::TaskQueue(Expr tasks, bool isPersistent, bool areEven)
    : tasks(tasks), blocks(tasks), isPersistent(isPersistent) {
  if (!isPersistent)
    return;
  Builder &b = tasks.builder();
  Expr multiprocessors(b, ThreadsOp::create(b, b.getIndexType()));
  blocks = select(tasks > maxTasks, tasks, min(tasks, multiprocessors));
  if (areEven)
    return;
  // Calls on other streams may run at the same time, so each has its own.
  memory =
      callRuntime(b, "attn_rt_device_zeros", b.getType<LLVM::LLVMPointerType>(),
                  select(tasks > blocks, tasks.like(4), 0).value());
  address = {b, LLVM::PtrToIntOp::create(b, b.getI64Type(), memory)};
}

void TaskQueue::release() const {
  if (hasCounter())
    callRuntime(tasks.builder(), "attn_rt_device_release", nullptr, memory);
}

Expr TaskQueue::draw(const Ring &ring, Expr turn) const {
  Expr isFirst = equal(threadIndex(turn.builder()), 0), next = tasks.toI32();
  ifThen(isFirst & (tasks > blocks), next,
         [&] { next = blocks.toI32() + fetchAndIncrement(address); });
  next = uniform(next);
  ring.waitUntilFree(turn);
  ifThen(isFirst, {}, [&] { store(sharedPointer(ring.offsetOf(turn)), next); });
  ring.full(turn).arriveIf(isFirst);
  return next;
}

static Expr receive(const Ring &ring, Expr turn) {
  ring.waitUntilFull(turn);
  Expr next = uniform(load(sharedPointer(ring.offsetOf(turn)), turn.type()));
  ring.empty(turn).arriveIf(equal(threadIndex(turn.builder()) % warpSize, 0));
  return next;
}

void TaskQueue::forEach(const Ring &ring, Expr draws, const Carried &variables,
                        function_ref<void(Expr)> body) const {
  Builder &b = tasks.builder();
  Expr task = blockIndex(b), count = tasks.toI32(), turn = task.like(0);
  if (!isPersistent)
    return body(task);
  if (!hasCounter())
    return forLoop(b, task, count, blocks.toI32(), variables, body);
  whileLoop(
      b, {variables, task, turn}, [&] { return task < count; },
      [&] {
        body(task);
        ifThen(
            draws, task, [&] { task = draw(ring, turn); },
            [&] { task = receive(ring, turn); });
        turn = turn + 1;
      });
}

} // namespace attn::nvgpu
