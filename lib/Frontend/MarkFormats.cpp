#include "lib/Frontend/MarkFormats.h"

#include "dialect/QuantizedOps.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;

namespace attn {

static bool onlyMovesElements(Operation *op) {
  return isa_and_present<AppendOp, PagedOp, linalg::TransposeOp, tensor::CastOp,
                         tensor::CollapseShapeOp, tensor::ConcatOp,
                         tensor::ExpandShapeOp, tensor::ExtractSliceOp,
                         tensor::InsertSliceOp>(op);
}

void markFormats(func::FuncOp function) {
  llvm::MapVector<Value, StringAttr> formats;
  auto noteAll = [&](Operation *op, StringAttr format) {
    for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
      if (getElementTypeOrSelf(value).isInteger(8))
        formats.try_emplace(value, format);
  };
  function.walk([&](Operation *op) {
    TypeSwitch<Operation *>(op).Case<DequantizeOp, QuantizeOp>(
        [&](auto own) { noteAll(op, own.getFormatAttr()); });
  });
  for (size_t i = 0; i < formats.size(); ++i) {
    auto [value, format] = formats.begin()[i];
    SmallVector<Operation *> neighbours(value.getUsers());
    neighbours.push_back(value.getDefiningOp());
    for (Operation *op : llvm::make_filter_range(neighbours, onlyMovesElements))
      noteAll(op, format);
  }

  for (BlockArgument argument : function.getArguments())
    if (StringAttr format = formats.lookup(argument))
      function.setArgAttr(argument.getArgNumber(), kFormatAttr, format);
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    if (StringAttr format = formats.lookup(result.get()))
      function.setResultAttr(result.getOperandNumber(), kFormatAttr, format);
}

} // namespace attn
