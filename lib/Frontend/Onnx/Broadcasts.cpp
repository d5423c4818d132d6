// The Emitter's broadcasting. A symbolic size may be 1 in a call, so an operand
// whose size is not known to be the result's is stretched. Most stretches turn
// out idle once the whole model has said which sizes are equal.

#include "dialect/CumulativeOps.h"
#include "lib/Analysis/Reach.h"
#include "lib/Frontend/Onnx/Emitter.h"
#include "lib/Frontend/Onnx/Refuse.h"
#include "lib/Sizes/Stretch.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::import {

/// A mask is never further than this from its positions, or from the scores.
static constexpr size_t kMaxMaskOps = 128;

Shape Emitter::broadcast(ArrayRef<Size> lhs, ArrayRef<Size> rhs) {
  Shape shape(lhs.size() < rhs.size() ? rhs : lhs);
  for (auto [size, left, right] :
       llvm::zip(llvm::reverse(shape), llvm::reverse(lhs), llvm::reverse(rhs)))
    size = symbols.broadcast(left, right);
  return shape;
}

Tensor Emitter::stretch(const Tensor &tensor, int64_t axis, const Size &size) {
  symbols.requireStretches(tensor.shape[axis], size);
  Tensor result = refresh(tensor);
  Size from = result.shape[axis], to = symbols.resolve(size);
  // Any other constant has been required to be the size.
  if (from == to || from.asConstant())
    return result;
  Value step = select(equal(symbols.valueOf(from), 1), symbols.valueOf(0), 1);
  OpFoldResult length = symbols.valueOf(to).value();
  if (std::optional<int64_t> number = to.asConstant())
    length = b.getIndexAttr(*number);
  result.shape[axis] = to;
  typeOf(result.shape, result.element());
  result.value = Stretch{axis, length, step}.apply(b, result.value, axis);
  if (auto op = result.value.getDefiningOp<tensor::ExtractSliceOp>())
    stretches.push_back({op, from, to});
  return result;
}

Tensor Emitter::within(Tensor tensor, ArrayRef<Size> shape) {
  if (tensor.shape.size() > shape.size())
    refuse("the shape {} does not broadcast to {}", print(tensor.shape),
           print(shape));
  shape = shape.take_back(tensor.rank());
  for (int64_t axis : llvm::seq(tensor.rank()))
    if (tensor.shape[axis] != shape[axis] && tensor.shape[axis] != 1)
      tensor = stretch(tensor, axis, shape[axis]);
  return refresh(tensor);
}

Tensor Emitter::expand(const Tensor &tensor, ArrayRef<Size> shape) {
  if (ArrayRef(tensor.shape) == shape)
    return tensor;
  return compute(
      tensor.element(), shape,
      Operand{within(tensor, shape), loopRange(0, std::ssize(shape))}, {},
      [](Point, Elements x) { return x[0]; });
}

Tensor Emitter::nonEmpty(const Tensor &tensor, ArrayRef<int64_t> axes) {
  Tensor source = refresh(tensor);
  Shape shape = source.shape;
  for (int64_t axis : axes)
    shape[axis] = symbols.sizeOf(max(symbols.valueOf(shape[axis]), 1));
  if (shape == source.shape)
    return source;
  Value zero = attn::constant(prologue, source.element(), 0);
  Value result =
      linalg::FillOp::create(b, zero, createEmpty(shape, source.element()))
          .getResult(0);
  if (llvm::is_contained(source.shape, 0))
    return withShape(result, shape);
  SmallVector<OpFoldResult> offsets(shape.size(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> steps(shape.size(), b.getIndexAttr(1));
  result = tensor::InsertSliceOp::create(
      b, source.value, result, offsets,
      tensor::getMixedSizes(b, b.getLoc(), source.value), steps);
  lengthened.emplace_back(result, source.value);
  return withShape(result, shape);
}

static bool keepsElements(Operation *op) {
  return isPointwise(op) || isa<tensor::ConcatOp, tensor::InsertSliceOp>(op);
}

/// Whether `tensor` comes by elementwise ops from one that `isWanted`.
static bool comesFrom(Value tensor, OpTest isWanted) {
  return llvm::any_of(findAbove(tensor, keepsElements, kMaxMaskOps), isWanted);
}

static bool isProduct(Operation *op) {
  auto generic = dyn_cast<linalg::GenericOp>(op);
  return isa<MatmulOp>(op) || (generic && generic.getNumReductionLoops() > 0 &&
                               generic.getNumDpsInputs() == 2);
}

static bool usesPositions(Operation *op) {
  if (isCumulative(op))
    return true;
  auto generic = dyn_cast<linalg::GenericOp>(op);
  return generic && llvm::any_of(generic.getOps<linalg::IndexOp>(),
                                 [](Operation *x) { return !x->use_empty(); });
}

/// Whether `tensor` joins a product of dynamic width, as a mask joins scores.
static bool meetsScores(Value tensor) {
  auto isScores = [](Value reached) {
    ArrayRef<int64_t> shape = shapeOf(reached);
    return !shape.empty() && ShapedType::isDynamic(shape.back()) &&
           comesFrom(reached, isProduct);
  };
  return isScores(tensor) ||
         llvm::any_of(findBelow(tensor, keepsElements, kMaxMaskOps),
                      [&](Operation *op) {
                        return keepsElements(op) && isScores(op->getResult(0));
                      });
}

/// Whether `tensor` masks a decay of running sums whose heads or channels come
/// after its tokens.
static bool masksDecayInFront(Value tensor) {
  auto isDecay = [](Operation *op) {
    auto generic = dyn_cast<linalg::GenericOp>(op);
    return generic && !generic.getOps<math::ExpOp>().empty() &&
           comesFrom(op->getResult(0), isCumulative);
  };
  return shapeOf(tensor).back() == 1 && comesFrom(tensor, usesPositions) &&
         !comesFrom(tensor, isCumulative) &&
         llvm::any_of(
             findBelow(tensor, keepsElements, kMaxMaskOps), [&](Operation *op) {
               return keepsElements(op) && comesFrom(op->getResult(0), isDecay);
             });
}

/// A mask must stay a formula of the plain query and key: that is how a causal
/// one or a decay is recognised, and what keeps it from being stored.
void Emitter::keepMasksFusable() {
  for (auto [result, source] : lengthened)
    if (meetsScores(result))
      result.replaceUsesWithIf(source, [](OpOperand &use) {
        return isa<tensor::ExtractOp>(use.getOwner());
      });
  for (auto &[op, from, to] : stretches) {
    ArrayRef<int64_t> shape = op.getSourceType().getShape();
    if (symbols.resolve(from - to) == 0 || shape.size() < 2 ||
        atRows(shape) == 1 || shape.back() == 1 ||
        Stretch::match(op)->axis < std::ssize(shape) - 2 ||
        !comesFrom(op.getSource(), usesPositions) || !meetsScores(op))
      continue;
    prologue.setLoc(op.getLoc());
    symbols.requireEqual(from, to,
                         "the sizes of scores and of a mask of positions");
  }
  for (auto &[mask, length, tokens] : stretches) {
    if (!masksDecayInFront(mask.getSource()))
      continue;
    // The first round may show that an earlier stretch is one of tokens.
    for (int round = 0; round < 2; ++round)
      for (auto &[op, from, to] : stretches) {
        if ((symbols.resolve(from - tokens) == 0) ==
            (symbols.resolve(to - tokens) == 0))
          continue;
        prologue.setLoc(op.getLoc());
        symbols.requireEqual(from, to, "the tokens of a decay and its factors");
      }
  }
}

void Emitter::dropIdleStretches() {
  for (auto &[op, from, to] : stretches) {
    if (symbols.resolve(from - to) != 0)
      continue;
    Builder at(op.getLoc(), op);
    op.replaceAllUsesWith(
        at.createOrFold<tensor::CastOp>(op.getType(), op.getSource()));
  }
}

} // namespace attn::import
