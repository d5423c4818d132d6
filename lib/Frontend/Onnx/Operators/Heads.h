// What the attention operators of all domains share. Heads have the shape
// `[batch, heads, tokens, d]`.

#ifndef ATTN_FRONTEND_ONNX_OPERATORS_HEADS_H
#define ATTN_FRONTEND_ONNX_OPERATORS_HEADS_H

#include "lib/Frontend/Onnx/Node.h"

namespace attn::import {

/// An attribute that counts heads.
int64_t countHeads(const Node &node, llvm::StringRef name);
/// From and to `[batch, tokens, heads · d]`.
Tensor splitHeads(Emitter &emit, const Tensor &tokens, const Size &count);
Tensor joinHeads(Emitter &emit, const Tensor &heads);

/// Multiplies by `factor`, or else by 1 / √`width`.
Tensor scaleDots(Emitter &emit, Tensor dots, std::optional<double> factor,
                 const Size &width);
/// Applies the node's `softcap`, if it has one.
Tensor capScores(const Node &node, const Tensor &scores);

/// Rotates the first channels of each head by the rows of two tables, whose
/// width is the number of pairs. `positions` is `[batch, tokens]`. An input of
/// three dimensions has `count` heads side by side, and so has the result.
Tensor rotateAt(Emitter &emit, const Tensor &input, const Size &count,
                const Tensor &cosines, const Tensor &sines,
                const Tensor &positions, bool isInterleaved);
/// `[batch, tokens]` positions that count up from each of `firsts`.
Tensor countFrom(Emitter &emit, const Tensor &firsts, const Size &tokens);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_OPERATORS_HEADS_H
