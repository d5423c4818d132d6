#include "lib/Memory/Caches.h"

#include "dialect/AttnDialect.h"
#include "lib/Emit/Strided.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Bufferization/IR/DstBufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace mlir::bufferization;

namespace attn {

/// Stores each element of `rows` at its sequence's position, if the cache has
/// such a row.
static void scatter(Builder &b, Value rows, Value cache, Value positions) {
  int64_t rank = cast<MemRefType>(rows.getType()).getRank();
  SmallVector<AffineExpr> sequence;
  for (auto [loop, size] :
       llvm::enumerate(cast<MemRefType>(positions.getType()).getShape()))
    sequence.push_back(size == 1 ? b.getAffineConstantExpr(0)
                                 : b.getAffineDimExpr(loop));
  Expr capacity(b, b.createOrFold<memref::DimOp>(cache, rank - 2));
  auto op = linalg::GenericOp::create(
      b, ValueRange{rows, positions}, ValueRange(),
      {b.getMultiDimIdentityMap(rank),
       AffineMap::get(rank, 0, sequence, b.getContext())},
      SmallVector<utils::IteratorType>(rank, utils::IteratorType::parallel),
      [](OpBuilder &, Location, ValueRange) {});

  b.setInsertionPointToStart(op.getBody());
  Exprs element = wrap(b, op.getBody()->getArguments()), point;
  for (int64_t loop : llvm::seq(rank))
    point.emplace_back(b, linalg::IndexOp::create(b, loop));
  Expr &row = point[rank - 2];
  row = row + element[1].toIndex();
  Expr isInside = row >= 0;
  ifThen(isInside & (row < capacity), {},
         [&] { memref::StoreOp::create(b, element[0], cache, unwrap(point)); });
  linalg::YieldOp::create(b);
}

namespace {

// An external model overrides by hiding.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
struct AppendModel
    : DstBufferizableOpInterfaceExternalModel<AppendModel, AppendOp> {
  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &options,
                          BufferizationState &state) const {
    SmallVector<Value> buffers;
    for (Value operand : op->getOperands()) {
      if (!isa<TensorType>(operand.getType()))
        return op->emitOpError("must go through attn-lower-graph first");
      FailureOr<Value> buffer = getBuffer(rewriter, operand, options, state);
      if (failed(buffer))
        return failure();
      buffers.push_back(*buffer);
    }
    Builder b(op->getLoc(), rewriter);
    scatter(b, buffers[0], buffers[1], buffers[2]);
    replaceOpWithBufferizedValues(rewriter, op, buffers[1]);
    return success();
  }
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

} // namespace

void registerBufferizableAppend(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, AttnDialect *) {
    AppendOp::attachInterface<AppendModel>(*context);
  });
}

/// Whether two arguments of one shape are the same elements, of which there is
/// at least one.
static Expr coincide(Builder &b, Value lhs, Value rhs) {
  auto addressOf = [&](Value buffer) {
    return Expr(b, memref::ExtractAlignedPointerAsIndexOp::create(b, buffer));
  };
  Strided left(b, lhs), right(b, rhs);
  Expr address = addressOf(lhs);
  Expr same = equal(address, addressOf(rhs));
  for (auto [size, own, other] :
       llvm::zip_equal(left.sizes, left.strides, right.strides)) {
    same = same & (size > 0);
    Expr isMoot = equal(size, 1);
    same = same & (isMoot | equal(own, other));
  }
  return same;
}

static void skipIfInPlace(linalg::CopyOp copy) {
  if (!copy->removeAttr(kCacheAttr))
    return;
  auto argument = dyn_cast<BlockArgument>(copy.getInputs()[0]);
  auto result = dyn_cast<BlockArgument>(copy.getOutputs()[0]);
  if (!argument || !result)
    return;
  bool isReadElsewhere = llvm::any_of(argument.getUsers(), [&](Operation *op) {
    return op != copy && !isa<memref::DimOp>(op) && !isOpTriviallyDead(op);
  });
  Builder b = Builder::atBlockBegin(copy.getLoc(), argument.getOwner());
  Expr apart = !coincide(b, argument, result);
  if (isReadElsewhere) {
    std::string name = getInputName(copy->getParentOfType<func::FuncOp>(),
                                    argument.getArgNumber());
    RequireOp::create(b, apart,
                      "attn.append: '" +
                          llvm::join(llvm::split(name, "{}"), "{ }") +
                          "' cannot be updated in place, since the graph also "
                          "reads it as it was",
                      ValueRange());
    return;
  }
  b.setInsertionPoint(copy);
  ifThen(apart, {}, [&] { b.clone(*copy); });
  copy.erase();
}

/// New rows that were computed in their place leave a copy onto themselves.
static bool copiesOntoItself(linalg::CopyOp copy) {
  auto from = copy.getInputs()[0].getDefiningOp<memref::SubViewOp>();
  auto to = copy.getOutputs()[0].getDefiningOp<memref::SubViewOp>();
  return from && to &&
         OperationEquivalence::isEquivalentTo(
             from, to, OperationEquivalence::IgnoreLocations);
}

void skipCopiesOfCachesInPlace(Operation *root) {
  root->walk([](linalg::CopyOp copy) {
    if (copiesOntoItself(copy))
      copy.erase();
    else
      skipIfInPlace(copy);
  });
}

} // namespace attn
