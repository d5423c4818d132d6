// TOSA has no softmax, and multiplies tensors of rank 3 only.

func.func @static_sizes(%q: tensor<2x3x5x8xf32>, %k: tensor<2x3x7x8xf32>, %v: tensor<2x3x7x8xf32>,
                        %bias: tensor<2x1x1x7xf32>) -> tensor<2x3x5x8xf32> {
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %shift = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> tensor<1xi8>
  %factor = "tosa.const"() {values = dense<0.25> : tensor<1x1x1x1xf32>} : () -> tensor<1x1x1x1xf32>
  %q_shape = tosa.const_shape {values = dense<[6, 5, 8]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %k_shape = tosa.const_shape {values = dense<[6, 8, 7]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %v_shape = tosa.const_shape {values = dense<[6, 7, 8]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %p_shape = tosa.const_shape {values = dense<[6, 5, 7]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %s_shape = tosa.const_shape {values = dense<[2, 3, 5, 7]> : tensor<4xindex>} : () -> !tosa.shape<4>
  %o_shape = tosa.const_shape {values = dense<[2, 3, 5, 8]> : tensor<4xindex>} : () -> !tosa.shape<4>

  %kt = tosa.transpose %k {perms = array<i32: 0, 1, 3, 2>} : (tensor<2x3x7x8xf32>) -> tensor<2x3x8x7xf32>
  %q3 = tosa.reshape %q, %q_shape : (tensor<2x3x5x8xf32>, !tosa.shape<3>) -> tensor<6x5x8xf32>
  %k3 = tosa.reshape %kt, %k_shape : (tensor<2x3x8x7xf32>, !tosa.shape<3>) -> tensor<6x8x7xf32>
  %dots3 = tosa.matmul %q3, %k3, %zero, %zero
      : (tensor<6x5x8xf32>, tensor<6x8x7xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<6x5x7xf32>
  %dots = tosa.reshape %dots3, %s_shape : (tensor<6x5x7xf32>, !tosa.shape<4>) -> tensor<2x3x5x7xf32>
  %scaled = tosa.mul %dots, %factor, %shift
      : (tensor<2x3x5x7xf32>, tensor<1x1x1x1xf32>, tensor<1xi8>) -> tensor<2x3x5x7xf32>
  %s = tosa.add %scaled, %bias : (tensor<2x3x5x7xf32>, tensor<2x1x1x7xf32>) -> tensor<2x3x5x7xf32>
  %top = tosa.reduce_max %s {axis = 3 : i32} : (tensor<2x3x5x7xf32>) -> tensor<2x3x5x1xf32>
  %shifted = tosa.sub %s, %top : (tensor<2x3x5x7xf32>, tensor<2x3x5x1xf32>) -> tensor<2x3x5x7xf32>
  %exp = tosa.exp %shifted : (tensor<2x3x5x7xf32>) -> tensor<2x3x5x7xf32>
  %sum = tosa.reduce_sum %exp {axis = 3 : i32} : (tensor<2x3x5x7xf32>) -> tensor<2x3x5x1xf32>
  %inverse = tosa.reciprocal %sum : (tensor<2x3x5x1xf32>) -> tensor<2x3x5x1xf32>
  %p = tosa.mul %exp, %inverse, %shift
      : (tensor<2x3x5x7xf32>, tensor<2x3x5x1xf32>, tensor<1xi8>) -> tensor<2x3x5x7xf32>
  %p3 = tosa.reshape %p, %p_shape : (tensor<2x3x5x7xf32>, !tosa.shape<3>) -> tensor<6x5x7xf32>
  %v3 = tosa.reshape %v, %v_shape : (tensor<2x3x7x8xf32>, !tosa.shape<3>) -> tensor<6x7x8xf32>
  %out3 = tosa.matmul %p3, %v3, %zero, %zero
      : (tensor<6x5x7xf32>, tensor<6x7x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<6x5x8xf32>
  %out = tosa.reshape %out3, %o_shape : (tensor<6x5x8xf32>, !tosa.shape<4>) -> tensor<2x3x5x8xf32>
  return %out : tensor<2x3x5x8xf32>
}

// A reshape can infer one size only, so batch and heads arrive folded.
func.func @dynamic_sizes(%q: tensor<6x?x8xf32>, %k: tensor<6x?x8xf32>, %v: tensor<6x?x8xf32>,
                         %bias: tensor<6x1x?xf32>) -> tensor<6x?x8xf32> {
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %shift = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> tensor<1xi8>
  %factor = "tosa.const"() {values = dense<0.25> : tensor<1x1x1xf32>} : () -> tensor<1x1x1xf32>

  %small = tosa.mul %q, %factor, %shift
      : (tensor<6x?x8xf32>, tensor<1x1x1xf32>, tensor<1xi8>) -> tensor<6x?x8xf32>
  %kt = tosa.transpose %k {perms = array<i32: 0, 2, 1>} : (tensor<6x?x8xf32>) -> tensor<6x8x?xf32>
  %dots = tosa.matmul %small, %kt, %zero, %zero
      : (tensor<6x?x8xf32>, tensor<6x8x?xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<6x?x?xf32>
  %s = tosa.add %dots, %bias : (tensor<6x?x?xf32>, tensor<6x1x?xf32>) -> tensor<6x?x?xf32>
  %top = tosa.reduce_max %s {axis = 2 : i32} : (tensor<6x?x?xf32>) -> tensor<6x?x1xf32>
  %shifted = tosa.sub %s, %top : (tensor<6x?x?xf32>, tensor<6x?x1xf32>) -> tensor<6x?x?xf32>
  %exp = tosa.exp %shifted : (tensor<6x?x?xf32>) -> tensor<6x?x?xf32>
  %sum = tosa.reduce_sum %exp {axis = 2 : i32} : (tensor<6x?x?xf32>) -> tensor<6x?x1xf32>
  %inverse = tosa.reciprocal %sum : (tensor<6x?x1xf32>) -> tensor<6x?x1xf32>
  %p = tosa.mul %exp, %inverse, %shift
      : (tensor<6x?x?xf32>, tensor<6x?x1xf32>, tensor<1xi8>) -> tensor<6x?x?xf32>
  %out = tosa.matmul %p, %v, %zero, %zero
      : (tensor<6x?x?xf32>, tensor<6x?x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<6x?x8xf32>
  return %out : tensor<6x?x8xf32>
}
