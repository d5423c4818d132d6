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

  // The graph may name a format itself, but it means something only for bytes.
  auto mark = [&](Value value, DictionaryAttr given) {
    NamedAttrList attributes(given);
    if (StringAttr format = formats.lookup(value))
      attributes.set(kFormatAttr, format);
    else if (!getElementTypeOrSelf(value).isInteger(8))
      attributes.erase(kFormatAttr);
    return attributes.getDictionary(function.getContext());
  };
  for (auto [i, argument] : llvm::enumerate(function.getArguments()))
    function.setArgAttrs(i, mark(argument, function.getArgAttrDict(i)));
  for (auto [i, result] :
       llvm::enumerate(function.front().getTerminator()->getOperands()))
    function.setResultAttrs(i, mark(result, function.getResultAttrDict(i)));
}

} // namespace attn
