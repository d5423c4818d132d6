// Level 4: the Hopper instructions that upstream cannot express. Internal.

#ifndef ATTN_HOPPER_OPS_TD
#define ATTN_HOPPER_OPS_TD

include "dialect/AttnBase.td"

def Attn_WgmmaOp : Attn_Op<"wgmma", [AttrSizedOperandSegments]> {
  let summary = "internal: starts a warpgroup's product of 64 × k by k × n";
  let description = [{
    Unlike `nvvm.wgmma.mma_async`, it can take `lhs` from four registers in
    place of a shared-memory descriptor. `rhs` is a descriptor; its rows in
    memory run along the reduction unless `rhs_rows_are_k`. An empty `sum` means
    zeros. Only another `attn.wgmma` or an `attn.wgmma_wait` may use the results.

    k is 32 bytes. `element_type` is that of `lhs`, and of `rhs` unless there is
    an `rhs_type`. Only fp8 types can be mixed, and only 16-bit types can have
    `rhs_rows_are_k`.
  }];
  let arguments = (ins
    Variadic<AnyTypeOf<[I32, I64]>>:$lhs, I64:$rhs, Variadic<F32>:$sum,
    TypeAttrOf<AnyTypeOf<[F16, BF16, F8E4M3FN, F8E5M2]>>:$element_type,
    OptionalAttr<TypeAttrOf<AnyTypeOf<[F8E4M3FN, F8E5M2]>>>:$rhs_type,
    UnitAttr:$rhs_rows_are_k
  );
  let results = (outs Variadic<F32>:$results);
  let assemblyFormat = [{
    `(` $lhs `:` type($lhs) `)` $rhs (`plus` $sum^)? attr-dict
    `->` type($results)
  }];
}

def Attn_WgmmaWaitOp : Attn_Op<"wgmma_wait"> {
  let summary = "internal: waits until at most `pending` groups are in flight";
  let description = [{
    It passes the finished accumulators through, so that no use of them can move
    above the wait, as it could with `nvvm.wgmma.wait.group.sync.aligned`.
  }];
  let arguments = (ins Variadic<F32>:$in_flight, I32Attr:$pending);
  let results = (outs Variadic<F32>:$results);
  let assemblyFormat = "$pending `(` $in_flight `)` attr-dict `->` type($results)";
}

#endif // ATTN_HOPPER_OPS_TD
