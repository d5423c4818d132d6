// Someone else's program, with an attention in the middle. Q and K are zero, so
// each query averages the values that it sees, and V's row j is j.
!heads = tensor<100x16xf32>

func.func private @causal_attention(!heads, !heads, !heads) -> !heads

func.func @main() -> f32 {
  %zeros = arith.constant dense<0.0> : !heads
  %values = tensor.generate {
  ^bb0(%j: index, %x: index):
    %integer = arith.index_cast %j : index to i32
    %real = arith.sitofp %integer : i32 to f32
    tensor.yield %real : f32
  } : !heads

  %out = call @causal_attention(%zeros, %zeros, %values)
      : (!heads, !heads, !heads) -> !heads

  // The mean of 0 to 84 is 42.
  %row = arith.constant 84 : index
  %column = arith.constant 3 : index
  %mean = tensor.extract %out[%row, %column] : !heads
  return %mean : f32
}
