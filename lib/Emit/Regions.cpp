#include "lib/Emit/Regions.h"

#include "lib/Emit/Strided.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {
namespace {

VectorType findVectorType(ArrayRef<Expr> values) {
  for (Expr value : values)
    if (auto vector = dyn_cast<VectorType>(value.type()))
      return vector;
  return {};
}

Exprs operandsOf(Builder &b, Operation &op, const IRMapping &mapping) {
  return llvm::map_to_vector<4>(op.getOperands(), [&](Value operand) {
    return Expr(b, mapping.lookupOrDefault(operand));
  });
}

} // namespace

void inlineOp(Builder &b, Operation &op, IRMapping &mapping,
              TableReader reader) {
  Exprs operands = operandsOf(b, op, mapping);
  if (auto read = dyn_cast<ReadOp>(op)) {
    Expr element = reader(read, operands[0], ArrayRef(operands).drop_front());
    mapping.map(read.getResult(), element.value());
    return;
  }
  Operation *clone = b.clone(op, mapping);
  if (VectorType lanes = findVectorType(operands)) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(clone);
    for (auto [position, operand] : llvm::enumerate(operands))
      clone->setOperand(position, operand.shapedAs(lanes));
    for (Value result : clone->getResults())
      result.setType(lanes.clone(result.getType()));
  }
}

void bindRegion(IRMapping &values, Region &region, ArrayRef<Expr> leading,
                ArrayRef<Expr> row, Expr key, ValueRange captures) {
  SmallVector<Value> arguments = unwrap(leading);
  llvm::append_range(arguments, row);
  arguments.push_back(key);
  llvm::append_range(arguments, captures);
  values.map(region.getArguments().take_back(arguments.size()), arguments);
}

Exprs inlineResults(Builder &b, Region &region, IRMapping &values,
                    TableReader reader) {
  return llvm::map_to_vector<4>(
      region.front().back().getOperands(), [&](Value result) {
        return inlineValue(b, region, result, values, reader);
      });
}

Expr inlineValue(Builder &b, Region &region, Value value, IRMapping &values,
                 TableReader reader) {
  DenseSet<Value> needed = {value};
  SmallVector<Operation *> ops;
  auto isMissing = [&](Value result) {
    return needed.contains(result) && !values.contains(result);
  };
  for (Operation &op : llvm::reverse(region.front()))
    if (llvm::any_of(op.getResults(), isMissing)) {
      ops.push_back(&op);
      needed.insert_range(op.getOperands());
    }
  for (Operation *op : llvm::reverse(ops))
    inlineOp(b, *op, values, reader);
  return {b, values.lookupOrDefault(value)};
}

KeyTile inlineTile(Region &tiles, Expr step) {
  Value argument = tiles.getArgument(0);
  IRMapping values;
  values.map(argument, step.to(argument.getType()).value());
  for (Operation &inner : tiles.front().without_terminator())
    inlineOp(step.builder(), inner, values, readTable);
  Exprs tile = operandsOf(step.builder(), tiles.front().back(), values);
  return {tile[0].toI32(), tile[1].toI32(), tile[2]};
}

Expr readTable(ReadOp read, Expr table, ArrayRef<Expr> indices) {
  Builder &b = table.builder();
  Strided memory(b, table);
  Exprs clamped;
  for (auto [index, size] : llvm::zip(indices, memory.sizes))
    clamped.push_back(
        clamp(index, 0, size.to(getElementTypeOrSelf(index.type())) - 1));

  VectorType lanes = findVectorType(clamped);
  if (!lanes) {
    for (Expr &index : clamped)
      index = index.toIndex();
    return {b, memref::LoadOp::create(b, table.value(), unwrap(clamped))};
  }
  // A gather would read a vector of i1 as packed bits, so go lane by lane.
  Expr offsets = memory.offsetOf(clamped);
  Value flat = memory.flat();
  SmallVector<Value> elements;
  for (int64_t lane = 0; lane < lanes.getNumElements(); ++lane) {
    Value offset = vector::ExtractOp::create(b, offsets.value(), lane);
    elements.push_back(memref::LoadOp::create(b, flat, offset));
  }
  return {b, vector::FromElementsOp::create(b, lanes.clone(read.getType()),
                                            elements)};
}

Score inlineScore(PartialOp op, ArrayRef<Expr> products, ArrayRef<Expr> row,
                  Expr key, TableReader reader, IRMapping known) {
  Exprs results(products);
  if (!op.getScore().empty()) {
    bindRegion(known, op.getScore(), products, row, key, op.getCaptures());
    results = inlineResults(key.builder(), op.getScore(), known, reader);
  }
  Type type = products.front().type();
  Score score = {results.front().shapedAs(type)};
  if (op.getReduction())
    score.term = results.back().shapedAs(type);
  return score;
}

Expr inlineMask(PartialOp op, ArrayRef<Expr> row, Expr key, TableReader reader,
                IRMapping known) {
  Builder &b = key.builder();
  if (op.getMask().empty())
    return constant(b, b.getI1Type(), 1);
  bindRegion(known, op.getMask(), {}, row, key, op.getCaptures());
  return inlineResults(b, op.getMask(), known, reader).front();
}

Expr inlineWeight(PartialOp op, Expr weight, ArrayRef<Expr> row, Expr key,
                  TableReader reader, IRMapping known) {
  if (op.getWeight().empty())
    return weight;
  bindRegion(known, op.getWeight(), weight, row, key, op.getCaptures());
  Exprs results = inlineResults(key.builder(), op.getWeight(), known, reader);
  // What the region reads for a hidden key may be NaN.
  return select(equal(weight, 0), 0, results.front());
}

Expr inlineTerm(PartialOp op, Value term, ArrayRef<Expr> row, Expr key,
                IRMapping &known) {
  Region &region = *term.getParentRegion();
  if (region.getParentOp() != op)
    return {key.builder(), term};
  bindRegion(known, region, {}, row, key, op.getCaptures());
  return inlineValue(key.builder(), region, term, known, readTable);
}

bool weighsNothing(PartialOp op) {
  Region &region = op.getUnnormalized() ? op.getScore() : op.getWeight();
  return !region.empty() &&
         matchPattern(region.front().back().getOperand(0), m_AnyZeroFloat());
}

Expr Reducer::operator()(Expr lhs, Expr rhs) const {
  if (kind == RowReduction::Sum)
    return lhs + rhs;
  return {lhs.builder(), arith::MaximumFOp::create(lhs.builder(), lhs, rhs)};
}

Expr inlineEpilogue(ProductOp op, unsigned output, Expr sum, ArrayRef<Expr> row,
                    Expr column, TableReader reader) {
  Region &region = op.getEpilogues()[output];
  if (region.empty())
    return sum;
  IRMapping values;
  bindRegion(values, region, sum, row, column, op.getCaptures());
  return inlineResults(sum.builder(), region, values, reader).front();
}

Expr inlineDecay(Region &decay, ValueRange captures, ArrayRef<Expr> batch,
                 Expr age, TableReader reader) {
  IRMapping values;
  bindRegion(values, decay, {}, batch, age.toIndex(), captures);
  return inlineResults(age.builder(), decay, values, reader).front();
}

} // namespace attn
