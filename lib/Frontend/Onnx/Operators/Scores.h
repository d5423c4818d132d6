// What the attention operators of ONNX Runtime share.

#ifndef ATTN_FRONTEND_ONNX_OPERATORS_SCORES_H
#define ATTN_FRONTEND_ONNX_OPERATORS_SCORES_H

#include "lib/Frontend/Onnx/Operators/Heads.h"

namespace attn::import {

struct Heads {
  Tensor q, k, v;
};

/// One attention, from its scores to its result.
class Scores {
public:
  Scores(const Node &node, const Heads &heads);

  const Shape &shape() const { return scores.shape; }
  /// Applies booleans, or adds floats.
  void mask(const Tensor &rule);
  /// Adds `attention_bias`, if that input is given.
  void addBias(size_t input);
  /// Adds `mask_filter_value` where the input, if given, has padding.
  void filter(size_t input);
  /// With `unidirectional`, the first query sees one key more than `past`.
  void applyCausality(const Size &past);
  Tensor attend(const Tensor &sinks = {});

private:
  Tensor findKeysInSpans(const Tensor &bounds);

  const Node &node;
  Emitter &emit;
  Tensor scores, values;
  bool isGrouped;
};

/// The three parts of the last dimension, which have these `widths`.
Heads cutInThree(Emitter &emit, const Tensor &packed,
                 llvm::ArrayRef<Size> widths);

Tensors groupQueryAttention(const Node &node);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_OPERATORS_SCORES_H
