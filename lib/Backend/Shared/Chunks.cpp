#include "lib/Backend/Shared/Chunks.h"

using namespace mlir;

namespace attn {

ChunkOperands::ChunkOperands(Builder &b, ChunksOp op)
    : op(op), query(b, op.getQuery()), key(b, op.getKey()),
      value(b, op.getValue()), initial(b, op.getInitial()),
      final(b, op.getFinal()), hasInitial(b, op.getHasInitial()),
      hasFinal(b, op.getHasFinal()), begin(b, op.getBegin()),
      end(b, op.getEnd()), offset(b, op.getOffset()),
      batch(wrap(b, op.getOrigin().drop_back())),
      epilogue(op.getEpilogue(), op.getEpilogueCaptures()),
      firstColumn(b, op.getOrigin().back()),
      scale(op.getScale().convertToDouble()) {
  if (op.getOutput())
    output.emplace(b, op.getOutput());
}

Expr ChunkOperands::power(Expr age) const {
  return inlineDecay(op.getDecay(), op.getCaptures(), batch, age);
}

static Expr isWithin(Expr row, Expr rows) {
  Expr isPositive = row >= 0;
  return isPositive & (row < rows);
}

Expr ChunkOperands::hasKey(Expr position) const {
  return isWithin(position, min(key.sizes[0], end));
}

Expr ChunkOperands::hasQuery(Expr position) const {
  Expr rows = min(query.sizes[0], end - offset);
  return isWithin(position - offset, rows);
}

Exprs ChunkOperands::coordinatesAt(Expr position) const {
  Exprs coordinates = batch;
  coordinates.push_back(position - offset);
  return coordinates;
}

} // namespace attn
