#include "lib/Memory/Caches.h"

#include "dialect/AppendOp.h"
#include "dialect/Shapes.h"
#include "lib/Emit/Strided.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Bufferization/IR/DstBufferizableOpInterfaceImpl.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Dominance.h"

using namespace mlir;
using namespace mlir::bufferization;

namespace attn {

/// Stores each element of `rows` at its sequence's position, if the cache has
/// such a row. `table` may be null.
static void scatter(Builder &b, Value rows, Value cache, Value positions,
                    Value table) {
  int64_t rank = cast<MemRefType>(rows.getType()).getRank();
  SmallVector<AffineExpr> sequence;
  for (int64_t loop : llvm::seq(rankOf(positions)))
    sequence.push_back(shapeOf(positions)[loop] == 1
                           ? b.getAffineConstantExpr(0)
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
  Expr isInside;
  if (table) {
    PagedRow place = findPagedRow(table, cache, point[0], row);
    point[0] = place.page;
    row = place.row;
    isInside = place.page >= 0;
  } else {
    isInside = row >= 0;
    isInside = isInside & (row < capacity);
  }
  ifThen(isInside, {},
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
    SmallVector<Value> buffers(op->getOperands());
    for (Value &operand : buffers) {
      if (!isa<TensorType>(operand.getType()))
        continue;
      FailureOr<Value> buffer = getBuffer(rewriter, operand, options, state);
      if (failed(buffer))
        return failure();
      operand = *buffer;
    }
    AppendOp::Adaptor stored(buffers, cast<AppendOp>(op));
    Builder b(op->getLoc(), rewriter);
    scatter(b, stored.getRows(), stored.getCache(), stored.getPositions(),
            stored.getTable());
    replaceOpWithBufferizedValues(rewriter, op, stored.getCache());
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

/// Beside kCacheAttr: nothing that follows changes the copied elements.
static constexpr StringLiteral kKeptAttr = "attn.kept";

/// Whether a slice or a subview begins at the origin and skips nothing.
template <typename Op>
static bool isPrefix(Op op) {
  return op && op.getDroppedDims().none() && op.hasZeroOffset() &&
         op.hasUnitStride();
}

/// The argument that a tensor or a buffer is a prefix of, if there is one.
static BlockArgument findArgument(Value value) {
  while (Operation *op = value.getDefiningOp()) {
    if (!isa<CastOpInterface, ToTensorOp>(op) &&
        !isPrefix(dyn_cast<tensor::ExtractSliceOp>(op)) &&
        !isPrefix(dyn_cast<memref::SubViewOp>(op)))
      return {};
    value = op->getOperand(0);
  }
  bool isOfFunction = isa<func::FuncOp>(value.getParentBlock()->getParentOp());
  return isOfFunction ? cast<BlockArgument>(value) : nullptr;
}

/// The ops that write `tensor`, from the last to the one that starts from an
/// empty tensor. Nothing else sees the states between them.
static SmallVector<Operation *> findWriters(Value tensor, Block *block) {
  SmallVector<Operation *> writers;
  while (!tensor.getDefiningOp<tensor::EmptyOp>()) {
    Operation *op = tensor.getDefiningOp();
    if (!op || op->getBlock() != block ||
        (!writers.empty() && !tensor.hasOneUse()))
      return {};
    if (auto dps = dyn_cast<DestinationStyleOpInterface>(op)) {
      writers.push_back(op);
      tensor = dps.getTiedOpOperand(cast<OpResult>(tensor))->get();
    } else if (isa<tensor::CastOp>(op)) {
      tensor = op->getOperand(0);
    } else {
      return {};
    }
  }
  return writers;
}

/// Whether `writer` begins where `first` ends, along some dimension.
static bool liesBehind(Operation *writer, tensor::InsertSliceOp first) {
  auto insert = dyn_cast<tensor::InsertSliceOp>(writer);
  return insert && insert.hasUnitStride() &&
         llvm::any_of(
             llvm::zip_equal(insert.getMixedOffsets(), first.getMixedSizes()),
             [](auto pair) {
               return std::apply(isEqualConstantIntOrValue, pair);
             });
}

static void growInResult(MaterializeInDestinationOp result) {
  SmallVector<Operation *> writers =
      findWriters(result.getSource(), result->getBlock());
  if (writers.size() < 2 || !findArgument(result.getDest()))
    return;
  auto first = dyn_cast<tensor::InsertSliceOp>(writers.pop_back_val());
  BlockArgument past =
      isPrefix(first) ? findArgument(first.getSource()) : nullptr;
  if (!past || !DominanceInfo().properlyDominates(result.getDest(), first))
    return;

  Builder b(first.getLoc(), first);
  auto prefixOf = [&](Value buffer) -> Value {
    return memref::SubViewOp::create(b, buffer, first.getMixedOffsets(),
                                     first.getMixedSizes(),
                                     first.getMixedStrides());
  };
  Value source = prefixOf(past);
  auto copy = linalg::CopyOp::create(b, source, prefixOf(result.getDest()));
  copy->setAttr(kCacheAttr, b.getUnitAttr());
  if (first.getSource().getDefiningOp<ToTensorOp>() &&
      llvm::all_of(writers,
                   [&](Operation *op) { return liesBehind(op, first); }))
    copy->setAttr(kKeptAttr, b.getUnitAttr());

  auto type = cast<ShapedType>(result.getDest().getType());
  Value grown = ToTensorOp::create(b, first.getType().clone(type.getShape()),
                                   result.getDest(), /*restrict=*/true,
                                   /*writable=*/true);
  first.replaceAllUsesWith(
      b.createOrFold<tensor::CastOp>(first.getType(), grown));
  first.erase();
  result.setRestrict(false);
}

void growCachesInResults(Operation *root) { root->walk(growInResult); }

/// The ops that read a buffer's elements, also through views.
static void findReaders(Value buffer, SmallVectorImpl<Operation *> &readers) {
  for (Operation *user : buffer.getUsers())
    if (isa<memref::SubViewOp, memref::CastOp>(user))
      findReaders(user->getResult(0), readers);
    else if (!isa<memref::DimOp>(user) && !isOpTriviallyDead(user))
      readers.push_back(user);
}

/// Whether an op may need the cache as it was, after its output has changed.
static bool isReadElsewhere(BlockArgument cache, linalg::CopyOp copy) {
  SmallVector<Operation *> readers;
  findReaders(cache, readers);
  return llvm::any_of(readers, [&](Operation *op) {
    if (op == copy || (copy->hasAttr(kKeptAttr) &&
                       copy->getBlock()->findAncestorOpInBlock(*op)))
      return false;
    // The other side of a branch may bring it to the same output.
    BlockArgument output = findArgument(copy.getOutputs()[0]);
    return !op->hasAttr(kCacheAttr) || !output ||
           findArgument(op->getOperand(1)) != output;
  });
}

/// Marks the outputs that may be the cache which `copy` reads.
static void markUpdates(linalg::CopyOp copy, BlockArgument cache) {
  auto function = copy->getParentOfType<func::FuncOp>();
  auto mark = [&](BlockArgument output) {
    if (output)
      function.setArgAttr(
          output.getArgNumber(), kUpdatesAttr,
          mlir::Builder(function).getIndexAttr(cache.getArgNumber()));
  };
  Value updated = copy.getOutputs()[0];
  mark(findArgument(updated));
  // A cache that nothing else reads may also come back by way of a copy.
  if (!findArgument(updated) && !isReadElsewhere(cache, copy))
    for (Operation *user : updated.getUsers())
      if (auto onward = dyn_cast<linalg::CopyOp>(user))
        mark(findArgument(onward.getOutputs()[0]));
}

/// Whether `rhs` begins with the elements of `lhs`, of which there is at least
/// one.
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

static void refuseInPlace(linalg::CopyOp copy, BlockArgument cache,
                          Expr apart) {
  std::string name =
      getInputName(copy->getParentOfType<func::FuncOp>(), cache.getArgNumber());
  RequireOp::create(apart.builder(), apart,
                    "attn.append: '" +
                        llvm::join(llvm::split(name, "{}"), "{ }") +
                        "' cannot be updated in place, since the graph also "
                        "reads it as it was",
                    ValueRange());
}

static void skipIfInPlace(linalg::CopyOp copy, bool mustStay) {
  BlockArgument cache = findArgument(copy.getInputs()[0]);
  BlockArgument result = findArgument(copy.getOutputs()[0]);
  copy->removeAttr(kCacheAttr);
  copy->removeAttr(kKeptAttr);
  if (!cache || !result)
    return;
  Builder b = Builder::atBlockBegin(copy.getLoc(), cache.getOwner());
  Expr apart = !coincide(b, cache, result);
  if (mustStay)
    return refuseInPlace(copy, cache, apart);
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
  SmallVector<std::pair<linalg::CopyOp, bool>> copies;
  root->walk([&](linalg::CopyOp copy) {
    if (copiesOntoItself(copy))
      return copy.erase();
    if (!copy->hasAttr(kCacheAttr))
      return;
    BlockArgument cache = findArgument(copy.getInputs()[0]);
    if (cache)
      markUpdates(copy, cache);
    copies.emplace_back(copy, !cache || isReadElsewhere(cache, copy));
  });
  for (auto [copy, mustStay] : copies)
    skipIfInPlace(copy, mustStay);
}

} // namespace attn
