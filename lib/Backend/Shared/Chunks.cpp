#include "lib/Backend/Shared/Chunks.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

/// The sizes are those that the view was made with. Unlike the view, they do
/// not depend on the task, so scratch memory may have them.
static Strided withOwnSizes(Builder &b, Value memref) {
  Strided memory(b, memref);
  if (auto view = memref.getDefiningOp<memref::ReinterpretCastOp>())
    memory.sizes = wrap(b, getValueOrCreateConstantIndexOp(
                               b, b.getLoc(), view.getMixedSizes()));
  return memory;
}

static std::optional<Strided> ifAny(Builder &b, Value memref) {
  return memref ? std::optional(Strided(b, memref)) : std::nullopt;
}

/// Returns the stride of the dimension that it drops.
static Expr dropHeads(Strided &matrices) {
  Expr stride = matrices.strides.front();
  matrices.sizes.erase(matrices.sizes.begin());
  matrices.strides.erase(matrices.strides.begin());
  return stride;
}

ChunkOperands::ChunkOperands(Builder &b, ChunksOp op)
    : op(op), kind(op.getKind()), query(withOwnSizes(b, op.getQuery())),
      key(withOwnSizes(b, op.getKey())), value(withOwnSizes(b, op.getValue())),
      initial(b, op.getInitial()), final(b, op.getFinal()),
      gate(ifAny(b, op.getGate())), beta(ifAny(b, op.getBeta())),
      output(ifAny(b, op.getOutput())), residuals(ifAny(b, op.getResiduals())),
      checkpoints(ifAny(b, op.getCheckpoints())),
      hasInitial(b, op.getHasInitial()), hasFinal(b, op.getHasFinal()),
      begin(b, op.getBegin()), end(b, op.getEnd()), offset(b, op.getOffset()),
      heads(kind.grouped ? query.sizes.front() : indexConstant(b, 1)),
      batch(wrap(b, op.getOrigin().drop_back())),
      epilogue(op.getEpilogue(), op.getEpilogueCaptures()),
      firstColumn(b, op.getOrigin().back()),
      queryScale(op.getQueryScale().convertToDouble()),
      keyScale(op.getKeyScale().convertToDouble()) {
  for (std::optional<Strided> *each : {&gate, &beta})
    if (*each && (*each)->rows().asConstant() == 1)
      (*each)->strides.front() = indexConstant(b, 0);
  if (kind.grouped) {
    nextQuery = dropHeads(query);
    nextOutput = output ? dropHeads(*output) : Expr();
  }
}

ChunkOperands ChunkOperands::forHead(Expr head) const {
  ChunkOperands own = *this;
  if (!kind.grouped)
    return own;
  own.batch.back() = batch.back() + head;
  own.query.offset = query.offset + head * nextQuery;
  if (output)
    own.output->offset = output->offset + head * nextOutput;
  return own;
}

Expr ChunkOperands::power(Expr age) const {
  if (op.getDecay().empty())
    return f32Constant(age.builder(), 1);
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
