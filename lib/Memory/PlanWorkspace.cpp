// Replaces the temporaries of a function by views of one allocation.
//
// Sizes are known only at run time, but lifetimes are known now. Temporaries
// that are never alive together share a slot, and a slot is as large as its
// largest member.
#include "attn/Passes.h"
#include "lib/Memory/ByteSize.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn {
#define GEN_PASS_DEF_PLANWORKSPACEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// What a GPU's allocator gives, and more than a CPU needs.
static constexpr int64_t kSlotAlignment = 256;

namespace {

struct Temporary {
  memref::AllocOp alloc;
  memref::DeallocOp dealloc;
};

using Slot = SmallVector<Temporary>;

} // namespace

/// Moves the arithmetic behind `value` in front of `start`. Fails if it needs
/// more than the sizes of what exists there.
static LogicalResult hoist(Value value, Operation *start) {
  Operation *op = value.getDefiningOp();
  if (!op || op->getBlock() != start->getBlock() || op->isBeforeInBlock(start))
    return success();
  if (!isMemoryEffectFree(op) || op->getNumRegions() != 0)
    return failure();
  for (Value operand : op->getOperands())
    if (failed(hoist(operand, start)))
      return failure();
  op->moveBefore(start);
  return success();
}

/// In the order of their allocation.
static SmallVector<Temporary> findTemporaries(Block &body) {
  SmallVector<Temporary> found;
  for (auto alloc : llvm::to_vector(body.getOps<memref::AllocOp>())) {
    auto dealloc =
        llvm::find_if(alloc->getUsers(), llvm::IsaPred<memref::DeallocOp>);
    if (dealloc == alloc->user_end() || dealloc->getBlock() != &body ||
        !alloc.getType().getLayout().isIdentity())
      continue;
    Operation *start = found.empty() ? alloc : found.front().alloc;
    if (llvm::all_of(alloc.getDynamicSizes(),
                     [&](Value size) { return succeeded(hoist(size, start)); }))
      found.push_back({alloc, cast<memref::DeallocOp>(*dealloc)});
  }
  return found;
}

/// In bytes.
static double estimateSize(memref::AllocOp alloc) {
  // A guess that only decides which slot fits best.
  constexpr double typicalSize = 64;
  double size =
      static_cast<double>(DataLayout()
                              .getTypeSize(alloc.getType().getElementType())
                              .getFixedValue());
  for (int64_t extent : alloc.getType().getShape())
    size *= ShapedType::isDynamic(extent)
                ? typicalSize
                : static_cast<double>(std::max<int64_t>(extent, 1));
  return size;
}

/// Gives each temporary the free slot whose first member is nearest in size.
static SmallVector<Slot> assignSlots(ArrayRef<Temporary> temporaries) {
  SmallVector<Slot> slots;
  for (Temporary temporary : temporaries) {
    auto misfit = [&](const Slot &slot) {
      return std::abs(std::log(estimateSize(slot.front().alloc) /
                               estimateSize(temporary.alloc)));
    };
    Slot *best = nullptr;
    for (Slot &slot : slots)
      if (slot.back().dealloc->isBeforeInBlock(temporary.alloc) &&
          (!best || misfit(slot) < misfit(*best)))
        best = &slot;
    (best ? *best : slots.emplace_back()).push_back(temporary);
  }
  return slots;
}

static void plan(Block &body) {
  // A branch that is not taken needs no memory.
  for (auto branch : body.getOps<scf::IfOp>())
    for (Region &side : branch->getRegions())
      llvm::for_each(side, plan);
  SmallVector<Temporary> temporaries = findTemporaries(body);
  if (temporaries.size() < 2)
    return;
  SmallVector<Slot> slots = assignSlots(temporaries);

  Builder b(body.getParentOp()->getLoc(), temporaries.front().alloc);
  Exprs offsets = {indexConstant(b, 0)};
  for (Slot &slot : slots) {
    Expr bytes = indexConstant(b, 0);
    for (Temporary &member : slot)
      bytes = max(bytes, createByteSize(b, member.alloc.getType(),
                                        member.alloc.getDynamicSizes())
                             .toIndex());
    bytes = ceilDiv(bytes, kSlotAlignment) * kSlotAlignment;
    offsets.push_back(min(offsets.back() + bytes, kTooManyBytes));
  }
  Value workspace = memref::AllocOp::create(
      b, MemRefType::get({ShapedType::kDynamic}, b.getI8Type()),
      offsets.back().value());
  b.setInsertionPoint(body.getTerminator());
  memref::DeallocOp::create(b, workspace);

  for (auto [slot, offset] : llvm::zip(slots, offsets))
    for (auto [alloc, dealloc] : slot) {
      b.setInsertionPoint(alloc);
      dealloc.erase();
      alloc.replaceAllUsesWith(
          memref::ViewOp::create(b, alloc.getLoc(), alloc.getType(), workspace,
                                 offset, alloc.getDynamicSizes())
              .getResult());
      alloc.erase();
    }
}

namespace {

struct PlanWorkspacePass : impl::PlanWorkspacePassBase<PlanWorkspacePass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isDeclaration())
        plan(function.front());
  }
};

} // namespace
} // namespace attn
