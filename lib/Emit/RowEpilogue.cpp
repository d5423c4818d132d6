#include "lib/Emit/RowEpilogue.h"

#include "dialect/MapTensors.h"

using namespace mlir;

namespace attn {

RowEpilogue::RowEpilogue(Region &region, ValueRange captures)
    : region(region), captures(captures) {
  for (NormalizeOp op : region.getOps<NormalizeOp>())
    norm = op;
}

Value RowEpilogue::secondInput() const {
  return norm ? Value(norm.getResult()) : region.getArgument(0);
}

bool RowEpilogue::hasFirstPart() const {
  return norm && norm.getInput() != region.getArgument(0);
}

bool RowEpilogue::hasSecondPart() const {
  return !region.empty() &&
         region.front().back().getOperand(0) != secondInput();
}

Expr RowEpilogue::inlinePart(Value from, Value to, Expr element,
                             ArrayRef<Expr> row, Expr column,
                             TableReader reader) const {
  SmallVector<Value> arguments;
  for (Expr coordinate : row)
    arguments.push_back(coordinate.toIndex());
  arguments.push_back(column.toIndex());
  llvm::append_range(arguments, captures);
  IRMapping values;
  values.map(region.getArguments().drop_front(), arguments);
  values.map(from, element.value());
  return inlineValue(element.builder(), region, to, values, reader)
      .shapedAs(element.type());
}

Expr RowEpilogue::inlineFirstPart(Expr element, ArrayRef<Expr> row, Expr column,
                                  TableReader reader) const {
  return inlinePart(region.getArgument(0), norm.getInput(), element, row,
                    column, reader);
}

Expr RowEpilogue::inlineSecondPart(Expr element, ArrayRef<Expr> row,
                                   Expr column, TableReader reader) const {
  return inlinePart(secondInput(), region.front().back().getOperand(0), element,
                    row, column, reader);
}

RowEpilogue::Moments RowEpilogue::measure(
    Builder &b, function_ref<Expr(function_ref<Expr(Expr)>)> meanOf) const {
  Expr mean =
      norm.getRms() ? f32Constant(b, 0) : meanOf([](Expr x) { return x; });
  Expr meanSquare = meanOf([&](Expr x) {
    Expr deviation = x - mean;
    return deviation * deviation;
  });
  return {mean, 1 / sqrt(meanSquare + norm.getEpsilon().convertToDouble())};
}

} // namespace attn
