#include "dialect/Verify.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"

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

bool attn::mayBroadcast(Shape from, Shape to) {
  return from.size() <= to.size() &&
         llvm::equal(from, to.take_back(from.size()),
                     [](int64_t size, int64_t target) {
                       return size == 1 || mayEqual(size, target);
                     });
}

bool attn::mayServe(Shape operand, Shape output) {
  if (operand.size() > output.size())
    return false;
  return llvm::equal(
      operand.drop_back(2), output.take_back(operand.size()).drop_back(2),
      [](int64_t size, int64_t whole) {
        return mayEqual(size, whole) || (size > 0 && whole % size == 0);
      });
}

bool attn::viewShape(Value operand, std::optional<Shape> layout,
                     SmallVectorImpl<int64_t> &shape) {
  Shape own = cast<ShapedType>(operand.getType()).getShape();
  if (layout && (layout->size() != own.size() || !isPermutationVector(*layout)))
    return false;
  shape.assign(layout ? applyPermutation(own, *layout) : llvm::to_vector(own));
  return true;
}

LogicalResult attn::verifyOperands(Operation *op,
                                   const AttentionShapes &shapes) {
  Shape q = shapes.query, k = shapes.key, v = shapes.value, o = shapes.output;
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
  if (!mayEqual(q.back(), k.back()) || !mayEqual(v.back(), o.back()))
    return mismatch("has widths that differ");
  auto lengthOf = [](Shape matrices) { return matrices.drop_back().back(); };
  if (!mayEqual(lengthOf(q), lengthOf(o)) ||
      !mayEqual(lengthOf(k), lengthOf(v)))
    return mismatch("has lengths that differ");
  // C3
  if (shapes.paged && (k.size() != 4 || v.size() != 4 || o.size() < 4))
    return mismatch("needs four dimensions with a page table");
  // C4
  size_t pages = shapes.paged ? 1 : 0;
  if (!mayServe(q, o) || !mayServe(k.drop_front(pages), o) ||
      !mayServe(v.drop_front(pages), o))
    return mismatch("has a batch size that does not divide the output's");
  return success();
}

LogicalResult attn::verifySegments(Operation *op, std::optional<Shape> segments,
                                   const AttentionShapes &shapes) {
  constexpr size_t mostSegments = 4;
  constexpr int64_t mostChannels = int64_t{1} << 29;
  if (!segments)
    return success();
  if (segments->size() < 2 || segments->size() > mostSegments)
    return op->emitOpError() << "needs 2 to " << mostSegments
                             << " segments, not " << segments->size();
  auto isWidth = [](int64_t size) { return size > 0 && size <= mostChannels; };
  if (!llvm::all_of(*segments, isWidth) ||
      !llvm::is_contained({shapes.query.back(), shapes.key.back()},
                          llvm::sum_of(*segments)))
    return op->emitOpError()
           << "needs positive segments that add up to a static width: they are "
           << toString(*segments) << ", and Q is " << toString(shapes.query);
  return success();
}

static bool isScalarOp(Operation &op) {
  auto isScalar = [](Type type) { return type.isIntOrIndexOrFloat(); };
  return isa<ReadOp>(op) ||
         (isa_and_present<arith::ArithDialect, math::MathDialect>(
              op.getDialect()) &&
          llvm::all_of(op.getOperandTypes(), isScalar) &&
          llvm::all_of(op.getResultTypes(), isScalar));
}

static bool isFromConstants(Value value) {
  Operation *op = value.getDefiningOp();
  return op && isScalarOp(*op) &&
         llvm::all_of(op->getOperands(), isFromConstants);
}

LogicalResult attn::verifyScalarRegion(Region &region, StringRef name,
                                       ArrayRef<Type> leading,
                                       ValueRange captures,
                                       ArrayRef<Type> results) {
  if (region.empty())
    return success();
  Operation *parent = region.getParentOp();
  SmallVector<Type> arguments(leading);
  for (Type type : captures.getTypes()) {
    auto shaped = dyn_cast<ShapedType>(type);
    arguments.push_back(shaped && shaped.hasRank()
                            ? TableType::get(type.getContext(),
                                             shaped.getRank(),
                                             shaped.getElementType())
                            : type);
  }
  // C7
  if (!llvm::equal(region.getArgumentTypes(), arguments))
    return parent->emitOpError()
           << "needs a " << name << " region that takes " << arguments;
  auto yield = dyn_cast<YieldOp>(region.front().getTerminator());
  if (!yield || !llvm::equal(yield.getOperandTypes(), results))
    return parent->emitOpError()
           << "needs a " << name << " region that yields " << results;

  for (Operation &op : region.front()) {
    // C8
    if (&op != yield && !isScalarOp(op) &&
        !(isa<NormalizeOp>(op) && name == "row epilogue"))
      return op.emitOpError() << "is not allowed in a " << name << " region";
    // C9. Folding moves constants out of a region that is not isolated, and CSE
    // what is computed from them but does not fold, as an inexact truncf.
    for (Value operand : op.getOperands())
      if (operand.getParentRegion() != &region && !isFromConstants(operand))
        return op.emitOpError("uses a value that is not captured");
  }
  return success();
}

LogicalResult attn::verifyEpilogue(Region &epilogue, unsigned rank,
                                   ValueRange captures) {
  mlir::Builder b(epilogue.getParentOp()->getContext());
  SmallVector<Type> arguments = {b.getF32Type()};
  arguments.append(rank, b.getIndexType());
  if (failed(verifyScalarRegion(epilogue, "row epilogue", arguments, captures,
                                b.getF32Type())))
    return failure();
  if (epilogue.empty() || epilogue.getOps<NormalizeOp>().empty())
    return success();

  // Back ends overwrite a row as they normalise it.
  DenseSet<Value> stale = {epilogue.getArgument(0)};
  unsigned norms = 0;
  for (Operation &op : epilogue.front())
    if (isa<NormalizeOp>(op)
            ? ++norms > 1
            : llvm::any_of(op.getOperands(), [&](Value operand) {
                return stale.contains(operand);
              })) {
      if (isa<NormalizeOp, YieldOp>(op))
        return op.emitOpError("needs the element to pass through the one "
                              "attn.normalize of its epilogue");
      stale.insert_range(op.getResults());
    }
  return success();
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
