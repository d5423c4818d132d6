#include "lib/Gradient/Recurrence/Slots.h"

#include "dialect/Tensors.h"
#include "lib/Emit/Expr.h"

using namespace mlir;

namespace attn {

Value createTensor(Builder &b, ArrayRef<Expr> sizes, Type element) {
  return tensor::EmptyOp::create(b, getAsOpFoldResult(unwrap(sizes)), element);
}

static Value tabulate(Builder &b, Expr size, function_ref<Expr(Expr)> entry) {
  return mapTensors(b, {}, whole(createTensor(b, size, b.getI32Type())),
                    [&](Elements) { return entry(loopIndex(b, 0)).toI32(); });
}

static Expr lookUp(Value table, Expr index) {
  return extract(index.builder(), table, index).toIndex();
}

/// The last of `count` sequences that begins at `place` or before it.
static Expr findSequence(Expr place, Expr count,
                         function_ref<Expr(Expr)> beginOf) {
  Expr found = place.like(0);
  forLoop(place.builder(), 0, llvm::Log2_64(kMaxSize), 1, found, [&](Expr bit) {
    Expr next = min(found + ((kMaxSize / 2) >> bit), count - 1);
    found = select(beginOf(next) <= place, next, found);
  });
  return found;
}

Slots::Slots(Builder &b, Expr tokens, Value sequences) {
  Expr hasTokens = tokens > 0;
  // Before sequence s, which begins at `token`, lie s others with their room.
  auto blocksBefore = [&](Expr token, Term sequence) {
    return select(hasTokens, (token + sequence) / kSlotsInBlock + sequence, 0);
  };
  Expr number = sequences ? sizeOf(b, {sequences, 0}) - 1 : tokens.like(1);
  blocks = blocksBefore(tokens, number);
  count = blocks * kSlotsInBlock;
  if (!sequences)
    return;

  auto firstToken = [&](Expr s) {
    return clamp(lookUp(sequences, s), 0, tokens);
  };
  auto firstSlot = [&](Expr s) {
    return blocksBefore(firstToken(s), s) * kSlotsInBlock;
  };
  boundaries = tabulate(b, number + 1, firstSlot);
  reversedBoundaries = tabulate(
      b, number + 1, [&](Expr s) { return count - firstSlot(number - s); });
  tokenTable = tabulate(b, count, [&](Expr slot) {
    Expr s = findSequence(slot, number, firstSlot), first = firstToken(s);
    Expr token = first + slot - 1;
    token = token - firstSlot(s);
    Expr exists = token >= first;
    return select(exists & (token < firstToken(s + 1)), token, -1);
  });
  slotTable = tabulate(b, tokens, [&](Expr token) {
    Expr s = findSequence(token, number, firstToken);
    Expr place = token - firstToken(s) + 1;
    return firstSlot(s) + place;
  });
  endTable = tabulate(b, blocks, [&](Expr block) {
    Expr slot = block * kSlotsInBlock;
    Expr s = findSequence(slot, number, firstSlot), end = slot + kSlotsInBlock;
    return select(equal(firstSlot(s + 1), end), s, -1);
  });
}

Expr Slots::tokenAt(Expr slot) const {
  return tokenTable ? lookUp(tokenTable, clamp(slot, 0, count - 1)) : slot - 1;
}

Expr Slots::slotOf(Expr token) const {
  return slotTable ? lookUp(slotTable, token) : token + 1;
}

Expr Slots::sequenceEndingWith(Expr block) const {
  return endTable ? lookUp(endTable, block)
                  : select(equal(block, blocks - 1), block.like(0), -1);
}

} // namespace attn
