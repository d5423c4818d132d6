// The epilogue of one finished row, with its columns along the lanes.

#ifndef ATTN_CODEGEN_CPU_EPILOGUE_H
#define ATTN_CODEGEN_CPU_EPILOGUE_H

#include "lib/Codegen/CPU/Vectors.h"
#include "lib/Codegen/Common/RowEpilogue.h"

namespace attn::cpu {

/// `width` f32 values in one row of a scratch buffer, padded to whole vectors.
struct ScratchRow {
  const Buffer &buffer;
  Expr row, width;
  int64_t lanes;
};

/// Rewrites the row in place. `coordinates` holds its batch and its query.
void applyEpilogue(const RowEpilogue &epilogue, const ScratchRow &row,
                   llvm::ArrayRef<Expr> coordinates);

} // namespace attn::cpu

#endif // ATTN_CODEGEN_CPU_EPILOGUE_H
