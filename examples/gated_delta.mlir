// A Gated DeltaNet layer between its projections, as in Qwen3-Next. Two heads
// of Q and K serve four states. One kernel convolves, and one does all the rest.

!mixed = tensor<?x?x512xf32>
!history = tensor<?x512x3xf32>
!state = tensor<?x4x64x64xf32>
!keys = tensor<?x2x?x64xf32>
!values = tensor<?x4x?x64xf32>
!gate = tensor<?x4x?x1xf32>
!beta = tensor<?x4x?xf32>
!tokens = tensor<?x?x256xf32>

func.func @gated_delta(%x: !mixed, %taps: tensor<512x4xf32>, %gate: !gate, %beta: !beta,
                       %z: !tokens, %history: !history, %state: !state)
    -> (!tokens, !history, !state) {
  %sums, %next_history = attn.causal_conv channels_last %x, %taps from %history
      : (!mixed, tensor<512x4xf32>, !history) -> (!mixed, !history)

  // SiLU
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %batch = tensor.dim %x, %zero : !mixed
  %count = tensor.dim %x, %one : !mixed
  %unit = arith.constant 1.0 : f32
  %ones = tensor.splat %unit[%batch, %count] : !mixed
  %negated = arith.negf %sums : !mixed
  %powers = math.exp %negated : !mixed
  %divisors = arith.addf %ones, %powers : !mixed
  %mixed = arith.divf %sums, %divisors : !mixed

  %q_part = tensor.extract_slice %mixed[0, 0, 0] [%batch, %count, 128] [1, 1, 1]
      : !mixed to tensor<?x?x128xf32>
  %k_part = tensor.extract_slice %mixed[0, 0, 128] [%batch, %count, 128] [1, 1, 1]
      : !mixed to tensor<?x?x128xf32>
  %v_part = tensor.extract_slice %mixed[0, 0, 256] [%batch, %count, 256] [1, 1, 1]
      : !mixed to !tokens
  %q_heads = attn.split_heads %q_part into 2 : tensor<?x?x128xf32> -> !keys
  %k_heads = attn.split_heads %k_part into 2 : tensor<?x?x128xf32> -> !keys
  %v = attn.split_heads %v_part into 4 : !tokens -> !values

  // Rows of length 1
  %q_norm = attn.group_norm rms %q_heads axes [3] {epsilon = 1.0e-8} : !keys
  %k_norm = attn.group_norm rms %k_heads axes [3] {epsilon = 1.0e-8} : !keys
  %q = attn.scale %q_norm by 0.125 : !keys
  %k = attn.scale %k_norm by 0.125 : !keys

  %heads, %next_state = attn.recurrence delta %q, %k, %v gate %gate beta %beta from %state
      {scale = 0.125} : (!keys, !keys, !values, !gate, !beta, !state) -> (!values, !state)

  // %z is the output's gate, after its activation.
  %normed = attn.group_norm rms %heads axes [3] {epsilon = 1.0e-6} : !values
  %joined = attn.concat_heads %normed : !values -> !tokens
  %out = arith.mulf %joined, %z : !tokens
  return %out, %next_history, %next_state : !tokens, !history, !state
}
