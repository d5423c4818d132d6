// The rules of branches and loops on tensors. Their bodies are computed again.

#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "lib/Gradient/Rules/Rules.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace attn {

/// The values from outside its regions whose gradients `op` adds to.
static SmallVector<Value> findCaptures(Operation *op, Adjoints &adjoints) {
  SetVector<Value> captures;
  getUsedValuesDefinedAbove(op->getRegions(), captures);
  return llvm::filter_to_vector(captures,
                                [&](Value x) { return adjoints.wants(x); });
}

static Value copyInto(Builder &b, Value source, Value destination) {
  return source == destination
             ? source
             : linalg::CopyOp::create(b, source, destination).getResult(0);
}

static LogicalResult branch(scf::IfOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  SmallVector<Value> captures = findCaptures(op, adjoints), cotangents, sums;
  for (Value result : op.getResults())
    cotangents.push_back(adjoints.of(result));
  // A branch may only update tensors that have their own memory outside it.
  for (Value capture : captures)
    sums.push_back(bufferization::AllocTensorOp::create(
        b, getCotangentType(capture), ValueRange(), adjoints.take(capture)));
  auto reverse = scf::IfOp::create(b, ValueRange(sums).getTypes(),
                                   op.getCondition(), /*withElseRegion=*/true);
  for (auto [from, to] : llvm::zip(op.getRegions(), reverse.getRegions())) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(&to->front());
    IRMapping values;
    FailureOr<SmallVector<Value>> updated =
        adjoints.pullBack(from->front(), values, cotangents, captures, sums);
    if (failed(updated))
      return failure();
    for (auto [value, sum] : llvm::zip_equal(*updated, sums))
      value = copyInto(b, value, sum);
    scf::YieldOp::create(b, *updated);
  }
  // The copies tell the sizes, which those of a branch's results do not.
  for (auto [capture, sum] : llvm::zip_equal(captures, reverse.getResults()))
    adjoints.add(capture, copyInto(b, sum, createEmptyCotangent(b, capture)));
  return success();
}

namespace {

/// What a loop carries into each of its steps, as one tensor.
class History {
public:
  History(Builder &b, Expr steps, Value first);

  Value read(Value all, Expr step);
  Value write(Value all, Expr step, Value state);

  Value empty;

private:
  SmallVector<OpFoldResult> offsetsAt(Expr step);

  Builder &b;
  Value first;
  SmallVector<OpFoldResult> sizes, strides;
};

} // namespace

History::History(Builder &b, Expr steps, Value first) : b(b), first(first) {
  sizes = {getAsOpFoldResult(steps.value())};
  if (rankOf(first) > 0)
    sizes.append(tensor::getMixedSizes(b, b.getLoc(), first));
  empty = tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(first));
  sizes.front() = b.getIndexAttr(1);
  strides.assign(sizes.size(), sizes.front());
}

SmallVector<OpFoldResult> History::offsetsAt(Expr step) {
  SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
  offsets.front() = step.value();
  return offsets;
}

Value History::read(Value all, Expr step) {
  if (!isa<TensorType>(first.getType()))
    return extract(b, all, step);
  return tensor::ExtractSliceOp::create(b, getCotangentType(first), all,
                                        offsetsAt(step), sizes, strides);
}

Value History::write(Value all, Expr step, Value state) {
  if (!isa<TensorType>(state.getType()))
    state = linalg::FillOp::create(b, state, createEmptyCotangent(b, state))
                .getResult(0);
  return tensor::InsertSliceOp::create(b, state, all, offsetsAt(step), sizes,
                                       strides);
}

/// Puts a loop in place of `op` that also writes the histories of the carried
/// values at `positions`, and gives those.
static ValueRange recordHistories(Builder &b, scf::ForOp op,
                                  MutableArrayRef<History> histories,
                                  ArrayRef<size_t> positions) {
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(op);
  SmallVector<Value> firsts(op.getInitArgs());
  for (size_t i : positions)
    firsts.push_back(histories[i].empty);
  auto loop = scf::ForOp::create(b, op.getLowerBound(), op.getUpperBound(),
                                 op.getStep(), firsts);
  b.setInsertionPointToStart(loop.getBody());
  Expr done = Expr(b, loop.getInductionVar()) - Expr(b, op.getLowerBound());
  Expr step = (done / Expr(b, op.getStep())).toIndex();
  auto states = loop.getRegionIterArgs();
  SmallVector<Value> written;
  for (auto [i, all] :
       llvm::zip_equal(positions, states.take_back(positions.size())))
    written.push_back(histories[i].write(all, step, states[i]));

  IRMapping values;
  values.map(op.getBody()->getArguments(), loop.getBody()->getArguments());
  for (Operation &inner : *op.getBody())
    b.clone(inner, values);
  loop.getBody()->back().insertOperands(op.getNumResults(), written);
  op.replaceAllUsesWith(loop.getResults().drop_back(positions.size()));
  return loop.getResults().take_back(positions.size());
}

static LogicalResult loop(scf::ForOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Expr begin(b, op.getLowerBound()), stride(b, op.getStep()), steps;
  SmallVector<History> histories;
  {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(op);
    steps = ceilDiv(max(Expr(b, op.getUpperBound()) - begin, 0), max(stride, 1))
                .toIndex();
    for (Value first : op.getInitArgs())
      histories.emplace_back(b, steps, first);
  }
  auto isFloat = [](Value x) {
    return isa<FloatType>(getElementTypeOrSelf(x));
  };
  SmallVector<Value> captures = findCaptures(op, adjoints), carried;
  for (Value result : llvm::make_filter_range(op.getResults(), isFloat))
    carried.push_back(adjoints.ofOrZeros(result));
  for (Value capture : captures)
    carried.push_back(adjoints.take(capture));

  Value zero = indexConstant(b, 0);
  auto reverse = scf::ForOp::create(b, zero, steps.value(),
                                    indexConstant(b, 1).value(), carried);
  b.setInsertionPointToStart(reverse.getBody());
  Expr step = steps - 1 - Expr(b, reverse.getInductionVar());
  IRMapping values;
  values.map(op.getInductionVar(),
             (step.to(begin.type()) * stride + begin).value());
  ValueRange rest = reverse.getRegionIterArgs();
  SmallVector<Value> states, cotangents, inputs;
  for (auto [argument, history] :
       llvm::zip_equal(op.getRegionIterArgs(), histories)) {
    Value state = states.emplace_back(history.read(history.empty, step));
    values.map(argument, state);
    cotangents.emplace_back();
    if (!isFloat(state))
      continue;
    adjoints.watch(state);
    cotangents.back() = rest[inputs.size()];
    inputs.push_back(state);
  }
  SmallVector<Value> sums(inputs.size());
  llvm::append_range(sums, rest.drop_front(inputs.size()));
  inputs.append(captures);
  FailureOr<SmallVector<Value>> updated =
      adjoints.pullBack(*op.getBody(), values, cotangents, inputs, sums);
  if (failed(updated))
    return failure();
  scf::YieldOp::create(b, *updated);
  b.setInsertionPointAfter(reverse);

  // Of a tensor that no step of the reverse reads, only the sizes matter.
  SetVector<Value> needed = findNeeded(*updated);
  SmallVector<size_t> kept;
  for (auto [i, state] : llvm::enumerate(states))
    if (needed.contains(state) || !isa<TensorType>(state.getType()))
      kept.push_back(i);
  for (auto [i, all] :
       llvm::zip_equal(kept, recordHistories(b, op, histories, kept)))
    states[i].getDefiningOp()->setOperand(0, all);

  SmallVector<Value> sources =
      llvm::filter_to_vector(op.getInitArgs(), isFloat);
  sources.append(captures);
  for (auto [source, sum] : llvm::zip_equal(sources, reverse.getResults()))
    adjoints.add(source, sum);
  return success();
}

void attachControlRules(MLIRContext *context) {
  attachRule<branch, scf::IfOp>(context);
  attachRule<loop, scf::ForOp>(context);
}

} // namespace attn
