#include "lib/Gradient/Adjoints.h"

#include "dialect/GradientOps.h"
#include "dialect/Shapes.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Lowering/Plain.h"
#include "lib/Sizes/Views.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

#include "dialect/Differentiable.cpp.inc"

namespace attn {

bool isOverwritten(OpOperand &use) {
  auto op = dyn_cast<linalg::LinalgOp>(use.getOwner());
  return op && op.isDpsInit(&use) &&
         op.getMatchingIndexingMap(&use).isPermutation() &&
         (use.getOperandNumber() >= op.getBlock()->getNumArguments() ||
          !op.payloadUsesValueFromOperand(&use));
}

SetVector<Value> findInputs(Operation *op) {
  SetVector<Value> inputs;
  op->walk([&](Operation *user) {
    for (OpOperand &use : user->getOpOperands())
      if (!isa<tensor::DimOp>(user) && !isOverwritten(use) &&
          !op->isAncestor(use.get().getParentRegion()->getParentOp()))
        inputs.insert(use.get());
  });
  return inputs;
}

SetVector<Value> findNeeded(ValueRange wanted,
                            function_ref<bool(Value)> isGiven) {
  SetVector<Value> needed(wanted.begin(), wanted.end());
  for (size_t i = 0; i < needed.size(); ++i)
    if (Operation *op = Value(needed[i]).getDefiningOp();
        op && !(isGiven && isGiven(needed[i])))
      needed.insert_range(findInputs(op));
  return needed;
}

RankedTensorType getCotangentType(Value value) {
  auto tensor = dyn_cast<RankedTensorType>(value.getType());
  return tensor ? tensor : RankedTensorType::get({}, value.getType());
}

Type getWideType(Type type) {
  Type element = getElementTypeOrSelf(type);
  return element.isF64() ? element : Float32Type::get(type.getContext());
}

Value createEmptyCotangent(Builder &b, Value value, Type element) {
  RankedTensorType type = getCotangentType(value);
  return createEmpty(b, element ? type.clone(element) : type,
                     type.getRank() > 0 ? sizesOf(b, value) : Exprs());
}

Value createZeros(Builder &b, Value model, Type element) {
  return fillAlong(b, model, loopsOf(model),
                   element ? element : getElementTypeOrSelf(model), 0)
      .operand;
}

/// Terms are added in turn, so the error grows with their number. Past this
/// many it would show beside that of one f32 term.
static constexpr int64_t kLongestShortSum = 1024;

Type getSumType(Type element, int64_t count) {
  bool isLong = ShapedType::isDynamic(count) || count > kLongestShortSum;
  return element.isF32() && isLong ? Float64Type::get(element.getContext())
                                   : getWideType(element);
}

Value sumTo(Builder &b, Value terms, Value model) {
  Loops all = loopsOf(terms), loops(ArrayRef(all).take_back(rankOf(model)));
  int64_t spare = rankOf(terms);
  for (auto [loop, size] : llvm::zip(loops, getCotangentType(model).getShape()))
    if (size == 1 && shapeOf(terms)[loop] != 1)
      loop = spare++;
  if (loops == all)
    return terms;
  auto count = SaturatedInteger::wrap(1);
  for (auto [loop, size] : llvm::enumerate(shapeOf(terms)))
    if (!llvm::is_contained(loops, loop))
      count = count * SaturatedInteger::wrap(size);
  Type type = getSumType(getElementTypeOrSelf(model), count.asInteger());
  return mapTensors(b, whole(terms), {createZeros(b, model, type), loops},
                    [&](Elements x) { return x[1] + x[0].to(type); });
}

InFlightDiagnostic refuseGradient(Operation *op) {
  return emitError(op->getLoc())
         << "cannot differentiate '" << op->getName() << "'";
}

bool Adjoints::wants(Value value) {
  if (auto known = isActive.find(value); known != isActive.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  bool depends =
      op && !isa<StopGradientOp>(op) &&
      isa<FloatType>(getElementTypeOrSelf(value)) &&
      llvm::any_of(findInputs(op), [&](Value input) { return wants(input); });
  return isActive[value] = depends;
}

Value Adjoints::of(Value value) {
  SmallVector<Value, 1> parts = terms.lookup(value);
  if (parts.empty())
    return {};
  RankedTensorType type = getCotangentType(value);
  Type element = type.getElementType();
  auto addUp = [&](Elements x) {
    Expr sum = x[0].to(getWideType(type));
    for (Expr term : x.drop_front().drop_back())
      sum = sum + term.to(sum.type());
    return sum.to(element);
  };
  Value sum = parts.size() == 1
                  ? convertFloats(b, parts[0], element)
                  : mapTensors(b, llvm::map_to_vector(parts, whole),
                               whole(createEmptyCotangent(b, value)), addUp);
  terms[value] = {sum};
  return sum;
}

Value Adjoints::ofOrZeros(Value value) {
  Value cotangent = of(value);
  return cotangent ? cotangent : createZeros(b, value);
}

Value Adjoints::take(Value value) {
  Value cotangent = ofOrZeros(value);
  terms.erase(value);
  return cotangent;
}

void Adjoints::add(Value value, Value term) {
  if (term && wants(value))
    terms[value].push_back(castTo(
        b, term, getCotangentType(value).clone(getElementTypeOrSelf(term))));
}

Adjoints::Ops Adjoints::findOpsAfter(Operation *last) {
  auto first = last ? std::next(last->getIterator()) : b.getBlock()->begin();
  return Ops(
      llvm::make_pointer_range(llvm::make_range(first, b.getInsertionPoint())));
}

/// The op just before the builder. May be null.
static Operation *getLastOp(Builder &b) {
  return b.getInsertionPoint() == b.getBlock()->begin()
             ? nullptr
             : &*std::prev(b.getInsertionPoint());
}

LogicalResult Adjoints::sweepBlock(function_ref<void()> seed) {
  Ops ops = findOpsAfter(nullptr);
  // In order, so that no question recurses far.
  for (Operation *op : ops)
    for (Value result : op->getResults())
      wants(result);
  seed();
  return applyRules(ops);
}

LogicalResult Adjoints::sweep(function_ref<void()> emit) {
  Operation *last = getLastOp(b);
  emit();
  return applyRules(findOpsAfter(last));
}

LogicalResult Adjoints::through(Operation *op, Spelling spell, Value held) {
  bool wasWanted = held && wants(held);
  if (wasWanted)
    isActive[held] = false;
  LogicalResult result = sweep([&] {
    for (auto [old, value] : llvm::zip_equal(op->getResults(), spell()))
      add(value, of(old));
  });
  if (wasWanted)
    watch(held);
  return result;
}

LogicalResult Adjoints::rewrite(Operation *op, Spelling spell) {
  SmallVector<Value> values;
  Ops ops;
  {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(op);
    Operation *last = getLastOp(b);
    values = spell();
    ops = findOpsAfter(last);
  }
  for (auto [old, value] : llvm::zip_equal(op->getResults(), values))
    add(value, of(old));
  // The op stays until the sweep is over, since its values are keys here.
  op->replaceAllUsesWith(values);
  return applyRules(ops);
}

FailureOr<SmallVector<Value>>
Adjoints::pullBack(Block &block, IRMapping &values, ValueRange cotangents,
                   ValueRange inputs, ValueRange sums) {
  llvm::SaveAndRestore outer(terms, decltype(terms)());
  for (auto [input, sum] : llvm::zip_equal(inputs, sums))
    add(input, sum);
  if (failed(sweep([&] {
        for (Operation &op : block.without_terminator())
          if (!op.hasAttr(kCheckAttr))
            b.clone(op, values);
        for (auto [yielded, cotangent] :
             llvm::zip_equal(block.getTerminator()->getOperands(), cotangents))
          add(values.lookupOrDefault(yielded), cotangent);
      })))
    return failure();
  return llvm::map_to_vector(inputs, [&](Value x) { return ofOrZeros(x); });
}

LogicalResult Adjoints::applyRules(const Ops &ops) {
  Location outer = b.getLoc();
  for (Operation *op : llvm::reverse(ops)) {
    if (llvm::none_of(op->getResults(),
                      [&](Value result) { return terms.contains(result); }))
      continue;
    b.setLoc(op->getLoc());
    if (failed(applyRule(op)))
      return failure();
    // An outer sweep may come to the same op.
    for (Value result : op->getResults())
      terms.erase(result);
  }
  b.setLoc(outer);
  return success();
}

LogicalResult Adjoints::applyRule(Operation *op) {
  if (auto rule = dyn_cast<Differentiable>(op))
    return rule.differentiate(*this);
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return differentiateLinalg(structured, *this);
  if (auto decomposable = dyn_cast<Decomposable>(op))
    return through(op, [&] { return decomposable.decompose(b); });
  if (isa<Pointwise>(op) || isElementwiseOnTensors(op))
    return through(op, [&] { return SmallVector{lowerToMap(b, op)}; });
  if (op->getNumResults() != 1 || !isa<FloatType>(op->getResultTypes()[0]))
    return refuseGradient(op);
  // Scalar code is a map over a tensor of rank 0.
  return through(op, [&] {
    Value box = createEmptyCotangent(b, op->getResult(0));
    return SmallVector{mapTensors(b, {}, whole(box), [&](Elements) {
      return Expr(b, b.clone(*op)->getResult(0));
    })};
  });
}

} // namespace attn
