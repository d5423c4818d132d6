#include "lib/Backend/CPU/RegisterTile.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn::cpu {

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
