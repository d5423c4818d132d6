#include "lib/Frontend/Onnx/Branch.h"

#include "lib/Frontend/Onnx/Node.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace attn::import {

Tensor Branch::admit(function_ref<Tensor()> find) {
  OpBuilder::InsertPoint inside = emit.b.saveInsertionPoint();
  emit.b.setInsertionPoint(inside.getBlock()->getParentOp());
  Tensor outer = find();
  emit.b.restoreInsertionPoint(inside);
  return admit(outer);
}

Size Branch::admit(const Size &size) {
  Symbols &symbols = emit.symbols;
  Size outer = symbols.resolve(size);
  if (outer.asConstant())
    return outer;
  auto [entry, isNew] = sizes.try_emplace(outer);
  if (isNew) {
    Expr inner = select(isTaken, symbols.valueOf(outer), 0);
    entry->second = symbols.isNonNegative(outer)
                        ? symbols.declare(inner, symbols.print(outer))
                        : symbols.sizeOf(inner);
    symbols.suppose(outer, entry->second);
  }
  return entry->second;
}

Tensor Branch::admit(const Tensor &tensor) {
  if (!tensor.value || (tensor.known && tensor.isFloat()))
    return tensor;
  Tensor inner;
  if (tensor.known) {
    auto admitScalar = [&](Value scalar) -> Value {
      Size size = admit(emit.symbols.sizeOf(scalar));
      return size.asConstant()
                 ? scalar
                 : emit.symbols.valueOf(size).to(scalar.getType()).value();
    };
    inner = emit.fromScalars(tensor.element(), tensor.shape,
                             llvm::map_to_vector(*tensor.known, admitScalar));
  } else {
    inner = emit.slice(tensor,
                       llvm::map_to_vector(tensor.shape, [&](const Size &size) {
                         return Span{0, admit(size)};
                       }));
  }
  inner.isNonNegative = tensor.isNonNegative;
  inner.isUnsigned = tensor.isUnsigned;
  inner.format = tensor.format;
  return inner;
}

static Tensor chooseByData(Emitter &emit, const Tensor &condition,
                           const Tensor &ifTrue, const Tensor &ifFalse) {
  for (auto [first, second] : llvm::zip_equal(ifTrue.shape, ifFalse.shape))
    emit.symbols.requireEqual(
        first, second, "as data decides, the sizes that its branches give");
  return emit.map(ifTrue.element(),
                  {emit.reshape(condition, {}), emit.refresh(ifTrue),
                   emit.refresh(ifFalse)},
                  [](Elements x) { return select(x[0], x[1], x[2]); });
}

static void requireAlike(Emitter &emit, ArrayRef<Tensor> ifTrue,
                         ArrayRef<Tensor> ifFalse) {
  if (ifTrue.size() != ifFalse.size())
    refuse("its branches give {} and {} results", ifTrue.size(),
           ifFalse.size());
  for (auto [first, second] : llvm::zip_equal(ifTrue, ifFalse)) {
    requireSameType({first, second});
    if (first.rank() != second.rank())
      refuse("its branches give {} and {}, so its condition must be the same "
             "for all inputs",
             emit.print(first.shape), emit.print(second.shape));
  }
}

static Tensor describedAs(Tensor result, const Tensor &ifTrue,
                          const Tensor &ifFalse) {
  result.isNonNegative |= ifTrue.isNonNegative && ifFalse.isNonNegative;
  result.isUnsigned = ifTrue.isUnsigned;
  result.format = ifTrue.format;
  return result;
}

/// Such a tensor leaves a branch as it is stored, since it may be a cache.
static const Format *findWordFormat(const Tensor &tensor) {
  const Format *format = tensor.findPacking();
  return format && format->perWord() == 1 ? format : nullptr;
}

/// Both sides fill one tensor, from which later passes take the sizes.
static Value fill(Emitter &emit, Value destination, const Tensor &given) {
  Tensor tensor =
      emit.refresh(findWordFormat(given) ? emit.pack(given) : given);
  if (llvm::is_contained(tensor.shape, 0))
    return destination;
  Builder &b = emit.b;
  SmallVector<OpFoldResult> offsets(tensor.rank(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> steps(tensor.rank(), b.getIndexAttr(1));
  auto sizes = llvm::map_to_vector(tensor.shape, [&](const Size &size) {
    std::optional<int64_t> number = size.asConstant();
    return number ? OpFoldResult(b.getIndexAttr(*number))
                  : emit.symbols.valueOf(size).value();
  });
  return tensor::InsertSliceOp::create(b, tensor.value, destination, offsets,
                                       sizes, steps);
}

static Shape chooseShape(Symbols &symbols, Expr holds, const Tensor &ifTrue,
                         const Tensor &ifFalse) {
  Shape shape;
  for (auto [first, second] : llvm::zip_equal(ifTrue.shape, ifFalse.shape)) {
    Expr size = symbols.valueOf(first);
    shape.push_back(
        symbols.sizeOf(select(holds, size, symbols.valueOf(second))));
  }
  return shape;
}

/// Chosen in the prologue, a result can still decide a shape.
static Tensor chooseScalars(Emitter &emit, Expr holds, const Shape &shape,
                            const Tensor &ifTrue, const Tensor &ifFalse) {
  SmallVector<Value> scalars;
  for (auto [first, second] : llvm::zip_equal(*ifTrue.known, *ifFalse.known))
    scalars.push_back(
        select(holds, Expr(emit.prologue, first), Expr(emit.prologue, second)));
  return emit.fromScalars(ifTrue.element(), shape, scalars);
}

static Tensors chooseInPrologue(Emitter &emit, Expr holds,
                                function_ref<Tensors(bool, Branch *)> import) {
  Builder &b = emit.b;
  Symbols &symbols = emit.symbols;
  // Its types are known only when both sides have been imported.
  auto draft = scf::IfOp::create(b, TypeRange(), holds, /*addThenBlock=*/true,
                                 /*addElseBlock=*/true);
  std::array<Tensors, 2> sides;
  for (auto [i, side] : llvm::enumerate(sides)) {
    Expr isLeftOut = i == 0 ? !holds : holds;
    llvm::SaveAndRestore<std::optional<Expr>> excuse(
        symbols.excuse,
        symbols.excuse ? *symbols.excuse | isLeftOut : isLeftOut);
    Branch branch(emit, i == 0 ? holds : !holds);
    b.setInsertionPointToEnd(&draft->getRegion(i).front());
    side = import(i == 0, &branch);
  }
  requireAlike(emit, sides[0], sides[1]);

  b.setInsertionPoint(draft);
  Tensors results;
  SmallVector<Value> destinations;
  for (auto [first, second] : llvm::zip_equal(sides[0], sides[1])) {
    Shape shape = chooseShape(symbols, holds, first, second);
    const Format *format = findWordFormat(first);
    destinations.push_back(emit.createEmpty(
        shape, format ? format->declaredType(b) : first.element()));
    results.push_back({.shape = shape});
  }
  auto op = scf::IfOp::create(b, ValueRange(destinations).getTypes(), holds,
                              /*addThenBlock=*/false, /*addElseBlock=*/false);
  for (auto [i, side] : llvm::enumerate(sides)) {
    op->getRegion(i).takeBody(draft->getRegion(i));
    b.setInsertionPointToEnd(&op->getRegion(i).front());
    SmallVector<Value> filled;
    for (auto [destination, tensor] : llvm::zip_equal(destinations, side))
      filled.push_back(fill(emit, destination, tensor));
    scf::YieldOp::create(b, filled);
  }
  b.setInsertionPoint(draft->getBlock(), std::next(draft->getIterator()));
  draft.erase();

  for (auto [result, value, first, second] :
       llvm::zip_equal(results, op.getResults(), sides[0], sides[1])) {
    result = emit.withShape(value, result.shape);
    if (first.known && second.known && first.shape == second.shape)
      result = chooseScalars(emit, holds, result.shape, first, second);
    else if (const Format *format = findWordFormat(first))
      result = emit.unpack(result, *format, result.shape);
    result = describedAs(result, first, second);
  }
  return results;
}

Tensors choose(Emitter &emit, const Tensor &condition,
               function_ref<Tensors(bool, Branch *)> import) {
  if (condition.known)
    return chooseInPrologue(emit, {emit.prologue, condition.known->front()},
                            import);
  Tensors results = import(true, nullptr), others = import(false, nullptr);
  requireAlike(emit, results, others);
  for (auto [result, other] : llvm::zip_equal(results, others))
    result = describedAs(chooseByData(emit, condition, result, other), result,
                         other);
  return results;
}

} // namespace attn::import
