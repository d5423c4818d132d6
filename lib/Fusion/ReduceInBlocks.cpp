// Puts each linalg op that reduces an attention's weights, such as their mean
// over the heads, in a loop over blocks of queries that computes them anew.

#include "dialect/MapTensors.h"
#include "dialect/Shapes.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/SCF/Transforms/TileUsingInterface.h"

namespace attn {
#define GEN_PASS_DEF_REDUCEINBLOCKSPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Enough rows for the product to run at full speed.
static constexpr int64_t kBlockQueries = 96;

/// The loop of the user of `use` that runs along the queries.
static unsigned getQueryLoop(OpOperand &use) {
  AffineMap map =
      cast<linalg::LinalgOp>(use.getOwner()).getMatchingIndexingMap(&use);
  return map.getDimPosition(map.getNumResults() - 2);
}

static bool canTakeBlocks(OpOperand &use) {
  auto op = dyn_cast<linalg::LinalgOp>(use.getOwner());
  return op && op.getNumReductionLoops() > 0 &&
         llvm::count(op->getOperands(), use.get()) == 1 &&
         op.isDpsInput(&use) &&
         op.getMatchingIndexingMap(&use).isPermutation() && hasPlainMaps(op);
}

/// The weights of `count` queries from `first` on.
static SoftmaxOp computeBlock(Builder &b, SoftmaxOp softmax, OpFoldResult first,
                              OpFoldResult count) {
  MatmulOp dots = findProductsBehind(softmax.getInput()).front();
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), dots.getLhs());
  SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(sizes.size(), b.getIndexAttr(1));
  atRows(offsets) = first;
  atRows(sizes) = count;
  Value queries =
      tensor::ExtractSliceOp::create(b, dots.getLhs(), offsets, sizes, strides);
  Value block =
      createInferred<MatmulOp>(b, b.getF32Type(), queries, dots.getRhs(),
                               dots.getTransposeRhs(), dots.getGrouped());

  Region score;
  Scalarizer scalarizer(b, score, dots, dots.getType().getRank());
  scalarizer.yield(softmax.getInput());
  Expr offset(b, getValueOrCreateConstantIndexOp(b, b.getLoc(), first));
  Value empty = createEmpty(b, block.getType(), sizesOf(b, block));
  Value scores =
      mapTensors(b, whole(block), whole(empty), [&](ArrayRef<Expr> x) {
        Exprs arguments = {x[0]};
        llvm::append_range(arguments, getPoint(b, block));
        atRows(arguments) = atRows(arguments) + offset;
        arguments.append(wrap(b, scalarizer.getCaptures()));
        return inlineOnTensors(b, score, unwrap(arguments));
      });
  return SoftmaxOp::create(b, scores, softmax.getSink());
}

static void reduceInBlocks(OpOperand &use) {
  auto op = cast<linalg::LinalgOp>(use.getOwner());
  IRRewriter rewriter(op);
  SmallVector<OpFoldResult> tile(op.getNumLoops(), rewriter.getIndexAttr(0));
  tile[getQueryLoop(use)] = rewriter.getIndexAttr(kBlockQueries);
  FailureOr<scf::SCFTilingResult> tiled =
      scf::tileUsingSCF(rewriter, cast<TilingInterface>(*op),
                        scf::SCFTilingOptions().setTileSizes(tile));
  auto slice = tiled->tiledOps.front()
                   ->getOperand(use.getOperandNumber())
                   .getDefiningOp<tensor::ExtractSliceOp>();
  Builder b(op.getLoc(), slice);
  SoftmaxOp softmax = computeBlock(b, SoftmaxOp::findBehind(use.get()),
                                   atRows(slice.getMixedOffsets()),
                                   atRows(slice.getMixedSizes()));
  softmax->setAttr(kBlockAttr, b.getUnitAttr());
  Value block = convertFloats(b, softmax, slice.getType().getElementType());
  rewriter.replaceOp(slice, castTo(b, block, slice.getType()));
  rewriter.replaceOp(op, tiled->replacements);
}

static SmallVector<OpOperand *> findReductions(SoftmaxOp softmax) {
  SmallVector<MatmulOp> dots = findProductsBehind(softmax.getInput());
  if (!softmax->hasAttr(kScoresAttr) || Reason::of(softmax) || dots.empty() ||
      shapeOf(dots.front()) != shapeOf(softmax) ||
      atRows(shapeOf(softmax)) == 1)
    return {};
  SmallVector<Value> forms = {softmax};
  SetVector<Operation *> reducers;
  SmallVector<OpOperand *> uses;
  for (size_t i = 0; i < forms.size(); ++i)
    for (OpOperand &use : forms[i].getUses()) {
      // Weights that are stored anyway need not be computed twice.
      if (isa<func::ReturnOp>(use.getOwner()))
        return {};
      if (isa<arith::ExtFOp, arith::TruncFOp>(use.getOwner()))
        forms.push_back(use.getOwner()->getResult(0));
      else if (canTakeBlocks(use) && reducers.insert(use.getOwner()))
        uses.push_back(&use);
    }
  return uses;
}

namespace {

struct ReduceInBlocksPass : impl::ReduceInBlocksPassBase<ReduceInBlocksPass> {
  void runOnOperation() override {
    Scope scope(getOperation());
    SmallVector<SoftmaxOp> softmaxes;
    getOperation().walk([&](SoftmaxOp op) { softmaxes.push_back(op); });
    for (SoftmaxOp softmax : softmaxes)
      for (OpOperand *use : findReductions(softmax))
        reduceInBlocks(*use);
    if (!softmaxes.empty())
      resolveSizes(scope);
  }
};

} // namespace

} // namespace attn
