// RUN: attn-opt %s --attn-differentiate --split-input-file --verify-diagnostics -o /dev/null

func.func @recurrent(%x: tensor<8xf32>, %first: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{cannot differentiate 'linalg.reduce': it reduces by something other than a sum}}
  %0 = linalg.reduce ins(%x : tensor<8xf32>) outs(%first : tensor<f32>) dimensions = [0]
      (%term: f32, %total: f32) {
    %next = math.powf %total, %term : f32
    linalg.yield %next : f32
  }
  return %0 : tensor<f32>
}

// -----

// Off every path to a gradient, the same op is no error.
func.func @constant(%x: tensor<8xf32>, %first: tensor<f32>, %y: tensor<f32>) -> tensor<f32>
    attributes {attn.gradient = {wrt = [2]}} {
  %0 = linalg.reduce {math.powf} ins(%x : tensor<8xf32>) outs(%first : tensor<f32>) dimensions = [0]
  %1 = arith.mulf %0, %y : tensor<f32>
  return %1 : tensor<f32>
}

// -----

func.func @unknown(%x: tensor<8xf32>, %y: f32, %i: index) -> tensor<8xf32> {
  // expected-error @below {{cannot differentiate 'tensor.insert'}}
  %0 = tensor.insert %y into %x[%i] : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// expected-error @below {{@integers has no argument of floats}}
func.func @integers(%n: i32) -> i32 {
  return %n : i32
}

// -----

// expected-error @below {{@misspelt has no argument 'y'; choose from x}}
func.func @misspelt(%x: f32 {attn.name = "x"}) -> f32 attributes {attn.gradient = {wrt = ["y"]}} {
  return %x : f32
}

// -----

// expected-error @below {{@index has no gradient for the result 'out1', which is 'index'}}
func.func @index(%x: f32, %n: index) -> (f32, index) attributes {attn.gradient = {of = [1]}} {
  return %x, %n : f32, index
}

// -----

// expected-error @below {{attn.gradient takes lists of names or positions}}
func.func @request(%x: f32) -> f32 attributes {attn.gradient = {wrt = "x"}} {
  return %x : f32
}
