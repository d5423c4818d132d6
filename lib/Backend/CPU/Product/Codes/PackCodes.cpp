#include "lib/Backend/CPU/Product/Codes/PackCodes.h"

#include "dialect/Loads.h"
#include "dialect/MapTensors.h"
#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "lib/Backend/CPU/Product/Codes/CodedMatrix.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <map>

using namespace mlir;

namespace attn::cpu {
namespace {

bool onlyLoadsRead(ProductOp op, OpOperand &use) {
  int64_t capture = int64_t{use.getOperandNumber()} -
                    op.getCapturesMutable().begin()->getOperandNumber();
  return capture >= 0 && capture < std::ssize(op.getCaptures()) &&
         llvm::all_of(
             op.getEpilogues(),
             [&](Region &epilogue) {
               return epilogue.empty() ||
                      epilogue.getArgument(1 + op.getRank() + capture)
                          .use_empty();
             });
}

/// Adds the ops that look elements of `tensor` up, as a tied embedding does.
/// False if anything else would keep it stored.
bool findLookups(Value tensor, SmallVector<tensor::ExtractOp> &lookups) {
  return llvm::all_of(tensor.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (auto product = dyn_cast<ProductOp>(user))
      return product.hasLoads() && !product.getCaptures().empty() &&
             onlyLoadsRead(product, use);
    if (auto lookup = dyn_cast<tensor::ExtractOp>(user)) {
      lookups.push_back(lookup);
      return lookup.getType().getIntOrFloatBitWidth() <= 32;
    }
    return user->getNumResults() == 1 && findElements(user->getResult(0)) &&
           findLookups(user->getResult(0), lookups);
  });
}

void lookUpInSlabs(tensor::ExtractOp lookup, TypedAttr slabs, int64_t columns,
                   CodedMatrix::Copy copy) {
  Value table = lookup.getTensor();
  Builder outside(table.getLoc(), table.getDefiningOp());
  Value words = arith::ConstantOp::create(outside, slabs);

  Builder b(lookup.getLoc(), lookup);
  Expr position = indexConstant(b, 0);
  for (auto [index, size] : llvm::zip(lookup.getIndices(), shapeOf(table)))
    position = position * size + clamp(Expr(b, index), 0, size - 1);
  int64_t ofColumn = lookup.getTensor().getType().getNumElements() / columns;
  int64_t bits = lookup.getType().getIntOrFloatBitWidth();
  Expr column = position / ofColumn, bit = position % ofColumn * bits;
  constexpr int64_t width = CodeLayout::slabColumns;
  Expr slab = column / width, word = (bit / 32 + copy.plane.first) * width;
  Expr found = extract(b, words, {slab, word + column % width});
  found = {b, arith::BitcastOp::create(b, b.getI32Type(), found.value())};
  found = found ^ int32_t(copy.flipped * 0x01010101U);
  found = (found >> (bit % 32).toI32()).to(b.getIntegerType(bits));
  lookup.replaceAllUsesWith(
      b.createOrFold<arith::BitcastOp>(lookup.getType(), found.value()));
  lookup.erase();
}

/// A product of some of the outputs of `op`, which loses their regions.
ProductOp takeOutputs(ProductOp op, ArrayRef<unsigned> outputs) {
  auto pick = [&](auto all) {
    return llvm::map_to_vector(outputs, [&](unsigned i) { return all[i]; });
  };
  Builder b(op.getLoc(), op);
  auto part = ProductOp::create(b, op.getInput(), pick(op.getWeights()),
                                op.getCaptures(), pick(op.getOutputs()));
  auto segments = part.getProperties().operandSegmentSizes;
  part.getProperties() = op.getProperties();
  part.getProperties().operandSegmentSizes = segments;
  part->setDiscardableAttrs(op->getDiscardableAttrDictionary());
  if (op.getRotation()) {
    part.getRotationMutable().assign(op.getRotation());
    part.setHeadWidths(pick(*op.getHeadWidths()));
  }
  if (op.getPositions())
    part.getPositionsMutable().assign(op.getPositions());
  part = cast<ProductOp>(*addLoadRegions(part));
  for (auto [own, i] : llvm::enumerate(outputs)) {
    part.getEpilogues()[own].takeBody(op.getEpilogues()[i]);
    part.getLoadRegions()[1 + own].takeBody(op.getLoadRegions()[1 + i]);
    op.getResult(i).replaceAllUsesWith(part.getResult(own));
  }
  return part;
}

class CodePacker {
public:
  explicit CodePacker(ModuleOp module) {
    module.walk([&](arith::ConstantOp op) {
      if (ArrayRef<char> bytes = getStoredBytes(op.getValue());
          std::ssize(bytes) >= kLeastOutsideBytes)
        constants[bytes.data()].push_back(op);
    });
  }

  void pack(ProductOp op);
  void eraseUnused();

private:
  TypedAttr pack(const CodedMatrix &matrix);

  /// The large ones, by their bytes.
  DenseMap<const char *, SmallVector<Value>> constants;
  /// Layers may share weights.
  std::map<std::vector<int64_t>, TypedAttr> known;
  /// What may have lost its last use.
  SetVector<Value> replaced;
};

/// Null if that would store a table twice.
TypedAttr CodePacker::pack(const CodedMatrix &matrix) {
  TypedAttr &slabs = known[matrix.getKey()];
  if (slabs)
    return slabs;
  llvm::MapVector<tensor::ExtractOp, CodedMatrix::Copy> tied;
  for (ArrayRef<char> table : matrix.getTables()) {
    SmallVector<tensor::ExtractOp> lookups;
    for (Value constant : constants.lookup(table.data()))
      if (!findLookups(constant, lookups))
        return {};
    if (lookups.empty())
      continue;
    std::optional<CodedMatrix::Copy> copy = matrix.findCopy(table);
    for (tensor::ExtractOp lookup : lookups) {
      ShapedType type = lookup.getTensor().getType();
      if (!copy || countBytes(type) != std::ssize(table) ||
          type.getNumElements() % matrix.columns != 0)
        return {};
      tied.insert({lookup, *copy});
    }
  }
  slabs = computeWeight(matrix.getType(), "codes", matrix);
  for (auto [lookup, copy] : tied) {
    replaced.insert(lookup.getTensor());
    lookUpInSlabs(lookup, slabs, matrix.columns, copy);
  }
  return slabs;
}

void CodePacker::pack(ProductOp op) {
  // The outputs by their format, which is null for those that stay as they are.
  llvm::MapVector<DictionaryAttr, SmallVector<unsigned>> groups;
  SmallVector<TypedAttr> slabs;
  for (unsigned i : llvm::seq(op.getWeights().size())) {
    std::optional<CodedMatrix> matrix = CodedMatrix::find(op, i);
    slabs.push_back(matrix ? pack(*matrix) : TypedAttr());
    groups[slabs.back() ? matrix->getLayout().format.write(op.getContext())
                        : nullptr]
        .push_back(i);
  }
  if (llvm::none_of(slabs, [](TypedAttr own) { return bool(own); }))
    return;
  for (auto &[format, outputs] : groups) {
    ProductOp part = takeOutputs(op, outputs);
    if (format) {
      Builder b(part.getLoc(), part);
      for (auto [use, i] : llvm::zip(part.getWeightsMutable(), outputs)) {
        replaced.insert(use.get());
        use.set(arith::ConstantOp::create(b, slabs[i]));
        part.getLoadRegions()[use.getOperandNumber()].getBlocks().clear();
      }
      part.setPacked(true);
      part.setTransposeWeights(false);
      part.setCodesAttr(format);
    }
    eraseUnusedCaptures(part.getCapturesMutable(), findCapturingRegions(part));
  }
  replaced.insert_range(
      llvm::make_filter_range(op.getCaptures(), findElements));
  op.erase();
}

void CodePacker::eraseUnused() {
  while (!replaced.empty()) {
    Operation *op = replaced.pop_back_val().getDefiningOp();
    if (!op || op->getNumResults() != 1 || !isOpTriviallyDead(op))
      continue;
    replaced.insert_range(op->getOperands());
    op->erase();
  }
}

} // namespace

void packCodes(ModuleOp module) {
  SmallVector<ProductOp> products;
  module.walk([&](ProductOp op) {
    if (op.hasLoads() && !op.getLoad(0))
      products.push_back(op);
  });
  CodePacker packer(module);
  for (ProductOp op : products)
    packer.pack(op);
  packer.eraseUnused();
}

} // namespace attn::cpu
