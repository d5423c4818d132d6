// Replaces each attn.recurrence by an attn.linear_attention, and each
// attn.causal_conv by an attn.convolve, where the target has a kernel for it.

#include "dialect/RecurrenceOps.h"
#include "dialect/Shapes.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/Epilogue.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Sizes/Views.h"
#include "lib/Target/Backend.h"

namespace attn {
#define GEN_PASS_DEF_FUSERECURRENCESPASS
#include "attn/Passes.h.inc"

using namespace mlir;

namespace {

/// Q, K or V, and what the kernel is to do to each of its rows.
struct Rows {
  View view;
  double scale = 1;
  FloatAttr epsilon;
};

} // namespace

/// The same view of the tensor that this one's is a transposition or a widening
/// of. `scale` takes the factors on the way.
static View skipCopies(View view, double *scale) {
  while (true) {
    View source = viewOf(view.tensor, /*transposed=*/false, scale);
    for (int64_t &dimension : view.layout)
      dimension = source.layout[dimension];
    view.tensor = source.tensor;
    auto widening = view.tensor.getDefiningOp<arith::ExtFOp>();
    if (!widening)
      return view;
    view.tensor = widening.getIn();
  }
}

/// An RMS norm of whole rows is their L2 norm, times the root of their width.
static Rows findRows(Value operand) {
  Rows rows = {View(operand)};
  rows.view = skipCopies(rows.view, &rows.scale);
  auto norm = rows.view.tensor.getDefiningOp<GroupNormOp>();
  auto width = static_cast<double>(rows.view[kColumns].staticSize());
  if (!norm || !norm.getRms() || norm->getNumOperands() != 1 ||
      norm.getGroups() != 1 || width < 1 ||
      norm.getAxes() != ArrayRef(rows.view.layout.back()))
    return rows;
  rows.scale *= std::sqrt(width);
  rows.epsilon = FloatAttr::get(norm.getEpsilonAttr().getType(),
                                norm.getEpsilon().convertToDouble() * width);
  rows.view.tensor = norm.getInput();
  rows.view = skipCopies(rows.view, /*scale=*/nullptr);
  return rows;
}

/// For each dimension of the walker's tensor, the axis of `operand` that it is,
/// or −1 for a unit. Nothing if it joins or cuts axes.
static std::optional<SmallVector<int64_t>> findAxes(const ViewWalker &walker,
                                                    Value operand) {
  SmallVector<int64_t> axes;
  for (auto [size, joined] :
       llvm::zip_equal(shapeOf(walker.getTensor()), walker.getParts())) {
    ViewWalker::Parts parts = joined;
    llvm::erase_if(parts, [&](const ViewWalker::Part &part) {
      return shapeOf(operand)[part.axis] == 1;
    });
    if (parts.empty() ? size != 1 : parts.size() > 1 || !parts[0].isWhole())
      return std::nullopt;
    axes.push_back(parts.empty() ? -1 : parts[0].axis);
  }
  return axes;
}

/// The tensor behind the views that make a gate or a beta, with units added up
/// to `rank`. The last `skipped` dimensions come after those of `operand`.
static View viewBroadcast(Builder &b, Value operand, int64_t rank,
                          int64_t skipped) {
  Value source = operand;
  SmallVector<int64_t> axes = *findAxes(ViewWalker(operand), operand);
  for (auto walker = ViewWalker(operand).up(); walker; walker = walker->up())
    if (auto found = findAxes(*walker, operand);
        found && std::ssize(*found) <= rank) {
      source = walker->getTensor();
      axes = *found;
    }

  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), source);
  SmallVector<ReassociationIndices> groups;
  for (int64_t i : llvm::seq(rank))
    if (i < rankOf(source))
      groups.push_back({i});
    else if (!groups.empty())
      groups.back().push_back(i);
  sizes.resize(rank, b.getIndexAttr(1));
  axes.resize(rank, -1);

  View view(expand(b, source, groups, sizes));
  int64_t missing = rank - skipped - rankOf(operand);
  for (auto [i, dimension] : llvm::enumerate(view.layout)) {
    int64_t axis = static_cast<int64_t>(i) - missing;
    int64_t *own = llvm::find(axes, axis < 0 ? -1 : axis);
    own = own == axes.end() ? llvm::find(axes, -1) : own;
    dimension = own - axes.begin();
    *own = rank;
  }
  return view;
}

/// Gives the readers of `replaced` a result of a kernel.
static void replaceState(Builder &b, Value replaced, Value result) {
  b.setInsertionPointAfterValue(result);
  result = convertFloats(b, result, getElementTypeOrSelf(replaced));
  replaced.replaceAllUsesWith(castTo(b, result, replaced.getType()));
}

/// The sizes of a result, for code in front of its op.
static Exprs predictSizes(Builder &b, Value result) {
  Exprs sizes;
  SizeFormulas formulas = *findFormulas(result);
  for (auto [declared, formula] : llvm::zip_equal(shapeOf(result), formulas))
    sizes.push_back(ShapedType::isStatic(declared) ? indexConstant(b, declared)
                                                   : formula.emit(b));
  return sizes;
}

/// A destination for the state that `op` gives, unless nothing reads that.
static Value createNextState(Builder &b, Operation *op, Type element) {
  Value state = op->getResult(1);
  if (findReads(state).empty())
    return {};
  return tensor::EmptyOp::create(
      b, getAsOpFoldResult(unwrap(predictSizes(b, state))), element);
}

static llvm::Error checkPrecision(Operation *op) {
  if (!getComputeType(op).isF64())
    return llvm::Error::success();
  return refuse(Obstacle::DoublePrecision);
}

static llvm::Error fuse(RecurrenceOp op, const Backend &backend) {
  if (llvm::Error error = checkPrecision(op))
    return error;
  Builder b(op.getLoc(), op);
  Rows q = findRows(op.getQuery()), k = findRows(op.getKey());
  View v = skipCopies(View(op.getValue()), /*scale=*/nullptr);
  for (View *view : {&q.view, &k.view, &v})
    if (!llvm::all_equal({getElementTypeOrSelf(q.view.tensor),
                          getElementTypeOrSelf(k.view.tensor),
                          getElementTypeOrSelf(v.tensor)}))
      view->tensor = convertFloats(b, view->tensor, b.getF32Type());

  Gating gating = Gating::None;
  if (Value gate = op.getGate())
    gating = rankOf(gate) == 0 || atColumns(shapeOf(gate)) == 1
                 ? Gating::Token
                 : Gating::KeyChannel;
  std::optional<ChunkShape> shape =
      backend.chooseChunks({.elementType = getElementTypeOrSelf(v.tensor),
                            .keyWidth = k.view[kColumns].staticSize(),
                            .valueWidth = v[kColumns].staticSize(),
                            .gating = gating,
                            .delta = op.getDelta(),
                            .grouped = op.getGrouped()});
  if (!shape)
    return refuse(Obstacle::BeyondTarget,
                  "the chip has no kernel for a state of this size, so the "
                  "recurrence runs token by token");

  EpilogueBuilder epilogue(b, View(op.getResult()),
                           predictSizes(b, op.getResult()));
  epilogue.absorbReaders(shape->slices == 1 ? EpilogueReach::Norms
                                            : EpilogueReach::Views);
  RecurrenceOperands operands = {.query = q.view.tensor,
                                 .key = k.view.tensor,
                                 .value = v.tensor,
                                 .sequences = op.getSequences(),
                                 .output = epilogue.createOutput(),
                                 .finalState =
                                     createNextState(b, op, b.getF32Type())};
  if (op.getState())
    operands.state = convertFloats(b, op.getState(), b.getF32Type());
  auto place = [&](Value &into, Value operand, int64_t skipped) {
    if (!operand)
      return DenseI64ArrayAttr();
    View view = viewBroadcast(b, operand, rankOf(v.tensor), skipped);
    into = view.tensor;
    return view.getLayoutAttr();
  };
  DenseI64ArrayAttr gateLayout = place(operands.gate, op.getGate(), 0);
  DenseI64ArrayAttr betaLayout = place(operands.beta, op.getBeta(), 1);

  auto kernel = LinearAttentionOp::create(b, operands);
  kernel.setDelta(op.getDelta());
  kernel.setGrouped(op.getGrouped());
  kernel.setQueryScale(APFloat(q.scale * op.getScale().convertToDouble()));
  kernel.setKeyScale(APFloat(k.scale));
  kernel.setQueryEpsilonAttr(q.epsilon);
  kernel.setKeyEpsilonAttr(k.epsilon);
  kernel.setQueryLayoutAttr(q.view.getLayoutAttr());
  kernel.setKeyLayoutAttr(k.view.getLayoutAttr());
  kernel.setValueLayoutAttr(v.getLayoutAttr());
  kernel.setGateLayoutAttr(gateLayout);
  kernel.setBetaLayoutAttr(betaLayout);
  kernel.setOutputLayoutAttr(epilogue.getLayout());
  recordSources(kernel, op.getResult());
  emitRemark(kernel.getLoc())
      << "fused into a recurrence in chunks of " << shape->chunk << " tokens";
  if (q.epsilon || k.epsilon)
    emitRemark(kernel.getLoc()) << "normalises Q or K within the same kernel";
  if (operands.finalState)
    replaceState(b, op.getFinalState(), kernel.getResult(1));
  epilogue.finish(kernel.getEpilogue(), kernel.getEpilogueCapturesMutable());
  return llvm::Error::success();
}

static llvm::Error fuse(CausalConvOp op) {
  if (llvm::Error error = checkPrecision(op))
    return error;
  Builder b(op.getLoc(), op);
  EpilogueBuilder epilogue(b, View(op.getResult()),
                           predictSizes(b, op.getResult()));
  epilogue.absorbReaders(EpilogueReach::Elements);
  Value output = epilogue.createOutput();
  Value next = createNextState(b, op, getElementTypeOrSelf(op.getFinalState()));
  SmallVector<Type> types = {output.getType()};
  if (next)
    types.push_back(next.getType());
  auto kernel =
      ConvolveOp::create(b, types, op.getInput(), op.getWeight(), op.getBias(),
                         op.getState(), op.getSequences(), ValueRange(), output,
                         next, op.getDilation(), op.getChannelsLast());
  emitRemark(kernel.getLoc()) << "fused into a convolution";
  if (next)
    replaceState(b, op.getFinalState(), kernel.getResult(1));
  epilogue.finish(kernel.getEpilogue(), kernel.getCapturesMutable());
  return llvm::Error::success();
}

namespace {

struct FuseRecurrencesPass
    : impl::FuseRecurrencesPassBase<FuseRecurrencesPass> {
  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    SmallVector<Operation *> ops = scope.getOps();
    llvm::erase_if(ops, [](Operation *op) {
      return !isa<RecurrenceOp, CausalConvOp>(op);
    });
    // Readers first, so that each takes the scales and norms of its operands
    // before the kernel in front of it can.
    for (Operation *op : llvm::reverse(ops))
      reportNotFused(op, isa<RecurrenceOp>(op)
                             ? fuse(cast<RecurrenceOp>(op), *backend)
                             : fuse(cast<CausalConvOp>(op)));
    if (!ops.empty())
      resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
