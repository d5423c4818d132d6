#include "lib/Backend/CPU/Vectors.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace attn::cpu {
namespace {

VectorType typeOf(Expr vector) { return cast<VectorType>(vector.type()); }
int64_t lanesOf(Expr vector) { return typeOf(vector).getNumElements(); }

/// Lane i of the result is lane `source(i)` of the two vectors side by side.
Expr shuffle(Expr left, Expr right, int64_t lanes,
             function_ref<int64_t(int64_t)> source) {
  SmallVector<int64_t> mask = llvm::map_to_vector(llvm::seq(lanes), source);
  return {left.builder(),
          vector::ShuffleOp::create(left.builder(), left.value(), right.value(),
                                    mask)};
}

/// Cuts both vectors into runs of `run` lanes, and swaps the odd runs of the
/// first with the even runs of the second.
std::pair<Expr, Expr> butterfly(Expr first, Expr second, int64_t run) {
  int64_t lanes = lanesOf(first);
  Expr evens = shuffle(first, second, lanes, [&](int64_t i) {
    return i & run ? lanes + i - run : i;
  });
  Expr odds = shuffle(first, second, lanes,
                      [&](int64_t i) { return i & run ? lanes + i : i + run; });
  return {evens, odds};
}

} // namespace

Expr floatVector(Builder &b, int64_t lanes, double number) {
  return constant(b, VectorType::get(lanes, b.getF32Type()), number);
}

Expr laneNumbers(Builder &b, int64_t lanes) {
  auto numbers = llvm::to_vector(llvm::seq<int32_t>(lanes));
  return {b, arith::ConstantOp::create(b, b.getI32VectorAttr(numbers))};
}

Expr broadcast(Expr scalar, int64_t lanes) {
  return scalar.shapedAs(
      VectorType::get(lanes, getElementTypeOrSelf(scalar.type())));
}

Expr laneOf(Expr vector, int64_t lane) {
  Builder &b = vector.builder();
  return {b, vector::ExtractOp::create(b, vector.value(), lane)};
}

Expr slice(Expr vector, int64_t first, int64_t lanes) {
  return shuffle(vector, vector, lanes, [&](int64_t i) { return first + i; });
}

Expr permute(Expr vector, function_ref<int64_t(int64_t)> source) {
  return shuffle(vector, vector, lanesOf(vector), source);
}

Expr swapPairs(Expr vector) {
  return permute(vector, [](int64_t i) { return i ^ 1; });
}

Expr reduce(vector::CombiningKind kind, Expr vector) {
  Builder &b = vector.builder();
  return {b, vector::ReductionOp::create(b, kind, vector.value())};
}

Expr roundUp(Expr number, int64_t multiple) {
  return ceilDiv(number, multiple) * multiple;
}

Expr pitchFor(Expr words) {
  constexpr int64_t line = 16;
  return (ceilDiv(words, line) | 1) * line;
}

Expr bitcast(Expr vector, Type element) {
  if (getElementTypeOrSelf(vector.type()) == element)
    return vector;
  Builder &b = vector.builder();
  int64_t bits = lanesOf(vector) * typeOf(vector).getElementTypeBitWidth();
  auto type = VectorType::get(bits / element.getIntOrFloatBitWidth(), element);
  return {b, b.createOrFold<vector::BitCastOp>(type, vector.value())};
}

Expr zeroExtend(Expr integers, Type element) {
  if (getElementTypeOrSelf(integers.type()) == element)
    return integers;
  Builder &b = integers.builder();
  auto vector = dyn_cast<VectorType>(integers.type());
  return {b, arith::ExtUIOp::create(b, vector ? vector.clone(element) : element,
                                    integers.value())};
}

Expr toBits(Expr flags) {
  Builder &b = flags.builder();
  Expr bits = laneOf(bitcast(flags, b.getIntegerType(lanesOf(flags))), 0);
  return zeroExtend(bits, b.getI32Type());
}

Expr allOf(Expr flags) { return reduce(vector::CombiningKind::AND, flags); }

Expr higher(Expr best, Expr candidate) {
  return select(candidate > best, candidate, best);
}

Expr highestEverywhere(Expr vector) {
  int64_t lanes = lanesOf(vector);
  for (int64_t run = lanes / 2; run > 0; run /= 2)
    vector = higher(vector, shuffle(vector, vector, lanes,
                                    [&](int64_t i) { return i ^ run; }));
  return vector;
}

void transposeSquare(int64_t size, function_ref<Expr(int64_t)> takeRow,
                     function_ref<void(int64_t, Expr)> putColumn) {
  Exprs result = llvm::map_to_vector<4>(llvm::seq(size), takeRow);
  for (int64_t run = size / 2; run > 0; run /= 2)
    for (int64_t i = 0; i < size; ++i)
      if (!(i & run))
        std::tie(result[i], result[i + run]) =
            butterfly(result[i], result[i + run], run);
  for (int64_t i = 0; i < size; ++i)
    putColumn(i, result[i]);
}

Expr foldLanes(ArrayRef<Expr> vectors, int64_t run) {
  Exprs sums(vectors);
  int64_t lanes = lanesOf(sums.front());
  for (int64_t half = std::ssize(sums) / 2; half > 0; half /= 2)
    for (int64_t i = 0; i < half; ++i) {
      // One of the two shuffles is a blend, which any port can do.
      auto take = [&](int64_t flip) {
        return shuffle(sums[i], sums[i + half], lanes, [&](int64_t lane) {
          return (lane & half * run ? lanes + lane : lane) ^ flip;
        });
      };
      Expr kept = take(0);
      sums[i] = kept + take(half * run);
    }
  return sums.front();
}

Expr sumEach(ArrayRef<Expr> vectors) {
  Expr sum = foldLanes(vectors, 1);
  for (int64_t half = lanesOf(sum) / 2; half >= std::ssize(vectors);
       half /= 2) {
    Expr low = slice(sum, 0, half);
    sum = low + slice(sum, half, half);
  }
  return sum;
}

Buffer Buffer::scratch(Builder &b, Type element, ArrayRef<Term> shape) {
  SmallVector<OpFoldResult> sizes;
  for (const Term &size : shape)
    sizes.push_back(
        getAsOpFoldResult(size.materialize(b, b.getIndexType()).value()));
  return Buffer({b, memref::AllocOp::create(b, sizes, element)});
}

SmallVector<Value> Buffer::materialize(ArrayRef<Term> terms) const {
  Builder &b = memref.builder();
  return llvm::map_to_vector(terms, [&](const Term &term) {
    return term.materialize(b, b.getIndexType()).toIndex().value();
  });
}

Expr Buffer::load(ArrayRef<Term> indices) const {
  Builder &b = memref.builder();
  return {b, memref::LoadOp::create(b, memref.value(), materialize(indices))};
}

Expr Buffer::load(ArrayRef<Term> indices, int64_t lanes) const {
  Builder &b = memref.builder();
  auto type = VectorType::get(lanes, getElementTypeOrSelf(memref.type()));
  return {
      b, vector::LoadOp::create(b, type, memref.value(), materialize(indices))};
}

void Buffer::store(Expr scalarOrVector, ArrayRef<Term> indices) const {
  Builder &b = memref.builder();
  Value value = scalarOrVector;
  if (isa<VectorType>(value.getType()))
    vector::StoreOp::create(b, value, memref.value(), materialize(indices));
  else
    memref::StoreOp::create(b, value, memref.value(), materialize(indices));
}

void Buffer::prefetch(ArrayRef<Term> indices) const {
  memref::PrefetchOp::create(memref.builder(), memref.value(),
                             materialize(indices), /*isWrite=*/false,
                             /*localityHint=*/2, /*isDataCache=*/true);
}

} // namespace attn::cpu
