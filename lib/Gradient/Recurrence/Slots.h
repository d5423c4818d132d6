// The order in which a recurrence's backward pass takes the tokens.
//
// Each sequence lies in whole blocks of slots, with at least one empty slot
// before and after it. So a token's neighbour is never another sequence's, and
// blocks end at the same places in both directions.

#ifndef ATTN_GRADIENT_RECURRENCE_SLOTS_H
#define ATTN_GRADIENT_RECURRENCE_SLOTS_H

#include "dialect/MapTensors.h"

namespace attn {

constexpr int64_t kSlotsInBlock = 64;

/// An uninitialised tensor, static in those of `sizes` that are constants.
mlir::Value createTensor(Builder &b, llvm::ArrayRef<Expr> sizes,
                         mlir::Type element);

class Slots {
public:
  /// `sequences` is that of attn.recurrence, or null.
  Slots(Builder &b, Expr tokens, mlir::Value sequences);

  // For the body of a map.

  /// For an empty slot, a number that is no token's.
  Expr tokenAt(Expr slot) const;
  Expr slotOf(Expr token) const;
  /// The sequence whose last block this is, or −1.
  Expr sequenceEndingWith(Expr block) const;

  /// Both are 0 if there is no token.
  Expr count, blocks;
  /// The first slot of each sequence and then `count`, in each direction. Null
  /// unless sequences are packed.
  mlir::Value boundaries, reversedBoundaries;

private:
  mlir::Value tokenTable, slotTable, endTable;
};

} // namespace attn

#endif // ATTN_GRADIENT_RECURRENCE_SLOTS_H
