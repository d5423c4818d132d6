#include "dialect/Verify.h"

#include "dialect/Shapes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace attn;

std::string attn::toString(Shape shape) {
  auto sizes = llvm::map_range(shape, [](int64_t size) {
    return ShapedType::isDynamic(size) ? "?" : std::to_string(size);
  });
  return "[" + llvm::join(llvm::to_vector(sizes), ", ") + "]";
}

bool attn::mayEqual(int64_t lhs, int64_t rhs) {
  return lhs == rhs || ShapedType::isDynamic(lhs) || ShapedType::isDynamic(rhs);
}

bool attn::mayDivide(int64_t part, int64_t whole) {
  return mayEqual(part, whole) || (part > 0 && whole % part == 0);
}

bool attn::mayServe(Shape operand, Shape output) {
  return operand.size() <= output.size() &&
         llvm::equal(batchOf(operand),
                     batchOf(output.take_back(operand.size())), mayDivide);
}

std::string attn::toString(ArrayRef<Extent> extents) {
  return toString(llvm::map_to_vector(
      extents, [](Extent extent) { return extent.staticSize(); }));
}

Extents attn::extentsOf(Value operand, std::optional<Shape> layout) {
  Extents extents;
  for (int64_t i : llvm::seq(rankOf(operand)))
    extents.emplace_back(operand, layout ? (*layout)[i] : i);
  return extents;
}

bool attn::permutes(std::optional<Shape> layout, Value operand) {
  return !layout || (std::ssize(*layout) == rankOf(operand) &&
                     isPermutationVector(*layout));
}

LogicalResult attn::stateOperands(Operation *op,
                                  const AttentionExtents &extents,
                                  ShapeFacts &facts) {
  const Extents &q = extents.query, &k = extents.key, &v = extents.value,
                &o = extents.output;
  auto mismatch = [&](StringRef what) {
    return op->emitOpError()
           << what << ": Q is " << toString(q) << ", K " << toString(k)
           << ", V " << toString(v) << " and the output " << toString(o);
  };
  // C1
  if (!llvm::all_equal(
          llvm::map_range(op->getOperands().take_front(3), [](Value operand) {
            return getElementTypeOrSelf(operand);
          })))
    return op->emitOpError("needs Q, K and V of one element type");
  // C2
  if (std::min({q.size(), k.size(), v.size(), o.size()}) < 2)
    return mismatch("needs matrices");
  if (!facts.equal(atColumns(q), atColumns(k)))
    return mismatch("has widths that differ");
  if (!facts.equal(atRows(k), atRows(v)) || !facts.equal(atRows(q), atRows(o)))
    return mismatch("has lengths that differ");
  if (!facts.equal(atColumns(v), atColumns(o)))
    return mismatch("has widths that differ");
  // C3
  Value table = extents.pageTable;
  if (table && (k.size() != 4 || v.size() != 4 || o.size() < 4))
    return mismatch("needs four dimensions with a page table");
  if (SizeChecks *checks = facts.checks; checks && table) {
    Expr tokens = SizeFormula::product({table, 1}, atRows(k)).emit(checks->b);
    checks->requirePages(k[0], table, tokens);
    checks->requirePages(v[0], table, tokens);
    checks->requireEqual({table, 0}, o[0]);
  }
  // C4. The pages of a cache are no batch.
  auto serves = [&](ArrayRef<Extent> operand) {
    return operand.size() <= o.size() &&
           llvm::all_of_zip(batchOf(operand),
                            ArrayRef(o).take_back(operand.size()).drop_back(2),
                            [&](Extent part, Extent whole) {
                              return facts.divides(part, whole);
                            });
  };
  size_t pages = table ? 1 : 0;
  if (!serves(q) || !serves(ArrayRef(k).drop_front(pages)) ||
      !serves(ArrayRef(v).drop_front(pages)))
    return mismatch("has a batch size that does not divide the output's");
  return success();
}

LogicalResult attn::verifySegments(Operation *op, std::optional<Shape> segments,
                                   const AttentionExtents &extents) {
  constexpr size_t mostSegments = 4;
  if (!segments)
    return success();
  if (segments->size() < 2 || segments->size() > mostSegments)
    return op->emitOpError() << "needs 2 to " << mostSegments
                             << " segments, not " << segments->size();
  auto isWidth = [](int64_t size) { return size > 0 && size <= kMaxSize; };
  if (!llvm::all_of(*segments, isWidth) ||
      !llvm::is_contained(
          {extents.query.back().staticSize(), extents.key.back().staticSize()},
          llvm::sum_of(*segments)))
    return op->emitOpError()
           << "needs positive segments that add up to a static width: they are "
           << toString(*segments) << ", and Q is " << toString(extents.query);
  return success();
}

bool attn::mapsStepsToTiles(Region &region) {
  auto isPosition = [](Type type) {
    return type.isIndex() || type.isInteger(32);
  };
  auto tile =
      llvm::to_vector(region.front().getTerminator()->getOperandTypes());
  return region.getNumArguments() == 1 &&
         isPosition(region.getArgument(0).getType()) && tile.size() == 3 &&
         isPosition(tile[0]) && isPosition(tile[1]) && tile[2].isInteger(1);
}

void attn::getBufferEffects(
    DestinationStyleOpInterface op,
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  for (OpOperand &operand : op->getOpOperands()) {
    if (!isa<MemRefType>(operand.get().getType()))
      continue;
    if (op.isDpsInit(&operand))
      effects.emplace_back(MemoryEffects::Write::get(), &operand);
    else
      effects.emplace_back(MemoryEffects::Read::get(), &operand);
  }
}
