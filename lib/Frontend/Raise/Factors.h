// A matrix product as its two factors, from which it can be written again with
// its dimensions in any order.

#ifndef ATTN_FRONTEND_RAISE_FACTORS_H
#define ATTN_FRONTEND_RAISE_FACTORS_H

#include "lib/Frontend/Raise/Element.h"

namespace attn {

/// The elements that `op` multiplies for its result at `at`.
std::pair<Element, Element> getFactors(MatmulOp op, llvm::ArrayRef<int64_t> at,
                                       int64_t depth);

/// A sum of products of two stored elements.
struct Product {
  /// That of `op`, read from the earliest tensors that hold its factors.
  static Product of(MatmulOp op);

  /// Whether the last two of `loops` can be the rows and the columns.
  bool fits(llvm::ArrayRef<int64_t> loops) const {
    return !lhs.runsAlong(loops.back()) && !rhs.runsAlong(atRows(loops));
  }
  Product swapped() const { return {rhs, lhs, depth, elementType}; }
  /// Whether the factors alone give every one of `loops` its size.
  bool covers(llvm::ArrayRef<int64_t> loops) const {
    return lhs.runsAlong(depth) && rhs.runsAlong(depth) &&
           llvm::all_of(loops, [&](int64_t loop) {
             return loop == kUnit || lhs.runsAlong(loop) || rhs.runsAlong(loop);
           });
  }
  bool prefersTranspose() const { return rhs.at.back() == depth; }

  /// An attn.matmul with a dimension for each of `loops`, which must fit.
  Element create(Builder &b, llvm::ArrayRef<int64_t> loops,
                 bool grouped = false) const;

  Element lhs, rhs;
  int64_t depth;
  mlir::Type elementType;
};

} // namespace attn

#endif // ATTN_FRONTEND_RAISE_FACTORS_H
