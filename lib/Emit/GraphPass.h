// What the definition of a GraphPass of Passes.td needs.

#ifndef ATTN_EMIT_GRAPHPASS_H
#define ATTN_EMIT_GRAPHPASS_H

#include "attn/Passes.h"
#include "dialect/AttnDialect.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#endif // ATTN_EMIT_GRAPHPASS_H
