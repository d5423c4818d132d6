// attnc's passes. Passes.td describes each.

#ifndef ATTN_PASSES_H
#define ATTN_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace attn {

#define GEN_PASS_DECL
#include "attn/Passes.h.inc"

#define GEN_PASS_REGISTRATION
#include "attn/Passes.h.inc"

} // namespace attn

#endif // ATTN_PASSES_H
