// A multi-scale retention layer: (swish(X Wg) ⊙ GroupNorm(heads)) Wo, with 4 heads
// and rotated Q and K. It takes any piece of a sequence, given the state after
// the `past` tokens before it: zeros at first, and then its own second result.
// A long piece runs chunkwise, and a single token runs the recurrent form.
!tokens = tensor<?x?x256xf32>
!wide = tensor<?x?x512xf32>
!keys = tensor<?x4x?x64xf32>
!values = tensor<?x4x?x128xf32>
!scores = tensor<?x4x?x?xf32>
!state = tensor<?x4x64x128xf32>
!square = tensor<256x256xf32>
!up = tensor<512x256xf32>
!down = tensor<256x512xf32>
!channels = tensor<512xf32>
!gamma = tensor<4xf64>

func.func @retention_layer(%x: !tokens, %state: !state, %past: index,
    %wq: !square, %wk: !square, %wv: !up, %wg: !up,
    %weight: !channels, %bias: !channels, %wo: !down) -> (!tokens, !state) {
  %xq = attn.linear %x, %wq : (!tokens, !square) -> !tokens
  %xk = attn.linear %x, %wk : (!tokens, !square) -> !tokens
  %xv = attn.linear %x, %wv : (!tokens, !up) -> !wide
  %xg = attn.linear %x, %wg : (!tokens, !up) -> !wide
  %hq = attn.split_heads %xq into 4 : !tokens -> !keys
  %hk = attn.split_heads %xk into 4 : !tokens -> !keys
  %v = attn.split_heads %xv into 4 : !wide -> !values
  %q = attn.rope %hq interleaved at(%past : index) : !keys
  %rk = attn.rope %hk interleaved at(%past : index) : !keys
  %k = attn.scale %rk by 0.125 : !keys

  // γ = 1 − 2^(−5 − head)
  %gamma = arith.constant dense<[0.96875, 0.984375, 0.9921875, 0.99609375]> : !gamma
  %dots = attn.matmul %q, %k transpose_rhs : (!keys, !keys) -> !scores
  %decayed = attn.decay %dots by %gamma causal top_left : !scores, !gamma
  %recent = attn.matmul %decayed, %v : (!scores, !values) -> !values
  %earlier = attn.read_state %q, %state by %gamma : (!keys, !state, !gamma) -> !values
  %heads = arith.addf %recent, %earlier : !values
  %next = attn.update_state %k, %v by %gamma from %state
      : (!keys, !values, !gamma, !state) -> !state

  %joined = attn.concat_heads %heads : !values -> !wide
  %normed = attn.group_norm %joined axes [2] groups 4
      weight(%weight : !channels) bias(%bias : !channels) : !wide
  %gated = linalg.map ins(%normed, %xg : !wide, !wide) outs(%normed : !wide)
      (%y: f32, %gate: f32, %unused: f32) {
    %one = arith.constant 1.0 : f32
    %negated = arith.negf %gate : f32
    %exp = math.exp %negated : f32
    %sum = arith.addf %one, %exp : f32
    %swish = arith.divf %gate, %sum : f32
    %product = arith.mulf %swish, %y : f32
    linalg.yield %product : f32
  }
  %out = attn.linear %gated, %wo : (!wide, !down) -> !tokens
  return %out, %next : !tokens, !state
}
