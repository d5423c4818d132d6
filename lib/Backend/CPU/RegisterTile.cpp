#include "lib/Backend/CPU/RegisterTile.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/X86Vector/X86VectorDialect.h"

using namespace mlir;

namespace attn::cpu {

Expr WordFormat::pack(ArrayRef<Expr> vectors) const {
  if (!pairs)
    return vectors.front();
  Builder &b = vectors.front().builder();
  // Rounds halves up, which for weights is as good as to even.
  auto round = [&](Expr x) { return bitcast(x, b.getI32Type()) + 0x8000; };
  Expr low = round(vectors[0]) >> 16;
  return bitcast(low | (round(vectors[1]) & -0x10000), b.getF32Type());
}

Expr WordFormat::multiplyAdd(Expr left, Expr right, Expr sum) const {
  if (!pairs)
    return fma(left, right, sum);
  Builder &b = sum.builder();
  Value leftPairs = bitcast(left, b.getBF16Type());
  Value rightPairs = bitcast(right, b.getBF16Type());
  return {b, x86vector::DotBF16Op::create(b, sum.type(), sum.value(), leftPairs,
                                          rightPairs)};
}

Expr WordFormat::dropUnweighted(Expr values, Expr weights) const {
  Builder &b = values.builder();
  Type element = b.getIntegerType(32 / elements());
  Expr unweighted = equal(bitcast(weights, element), 0);
  return bitcast(select(unweighted, 0, bitcast(values, element)),
                 b.getF32Type());
}

/// A step is few enough instructions for the loop's own to count, above all
/// when another thread shares the core.
static void unrollTwice(scf::ForOp loop) {
  MLIRContext *context = loop.getContext();
  auto unroll = LLVM::LoopUnrollAttr::get(
      context, {}, OpBuilder(context).getI32IntegerAttr(2), {}, {}, {}, {}, {});
  loop->setAttr("loop_annotation", LLVM::LoopAnnotationAttr::get(
                                       context, {}, {}, {}, unroll, {}, {}, {},
                                       {}, {}, {}, {}, {}, {}, {}, {}));
}

RegisterTile::RegisterTile(Builder &b, int64_t rows, int64_t columns,
                           int64_t lanes)
    : sums(rows * columns, floatVector(b, lanes, 0)), b(b), rows(rows),
      columns(columns) {}

void RegisterTile::accumulate(Term begin, Term end, Term stride, Factor left,
                              Factor right, MultiplyAdd multiplyAdd) {
  Type type = sums.front().type();
  forLoop(b, begin, end, stride, {sums}, [&](Expr step) {
    Exprs rights;
    for (int64_t column = 0; column < columns; ++column)
      rights.push_back(right(column, step).shapedAs(type));
    for (int64_t row = 0; row < rows; ++row) {
      Expr factor = left(row, step).shapedAs(type);
      for (int64_t column = 0; column < columns; ++column) {
        Expr &sum = sums[row * columns + column];
        sum = multiplyAdd(factor, rights[column], sum);
      }
    }
  });
  // With one column unrolled, LLVM moves the sums between registers and spills.
  auto loop = sums.front().value().getDefiningOp<scf::ForOp>();
  if (loop && columns > 1)
    unrollTwice(loop);
}

void RegisterTile::forEach(
    function_ref<void(int64_t, int64_t, Expr)> visit) const {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      visit(row, column, sums[row * columns + column]);
}

} // namespace attn::cpu
