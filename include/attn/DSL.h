// Attention graphs as constexpr C++. docs/dsl.md is the manual.
//
//   using namespace attn::dsl;
//   constexpr auto q = input<f32, "heads", "tokens", 64>("q");
//   ...
//   constexpr auto scores = mask(matmul(q, transpose(k)) / 8, causal);
//   constexpr Graph attend("attend", {q, k, v}, matmul(softmax(scores), v));
//   int main() { return emit(attend); }
//
// An expression's type holds its element type and shape, so the C++ compiler
// checks them. Its value holds the graph that computes it.

#ifndef ATTN_DSL_H
#define ATTN_DSL_H

#include "attn/DSL/Attention.h"
#include "attn/DSL/Layers.h"
#include "attn/DSL/Print.h"
#include "attn/DSL/Quantized.h"
#include "attn/DSL/Recurrence.h"
#include "attn/DSL/Retention.h"

#endif // ATTN_DSL_H
