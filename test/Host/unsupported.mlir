// What cannot be compiled is refused at its place in the graph.
// RUN: attn-opt %s --attn-to-llvm --split-input-file --verify-diagnostics

// expected-error @below {{cannot compile the type 'tensor<*xf32>'}}
func.func @unranked(%x: tensor<*xf32>) -> tensor<*xf32> {
  return %x : tensor<*xf32>
}

// -----

// expected-error @below {{cannot compile the type 'memref<4xf32>'}}
func.func @buffer(%x: memref<4xf32>) -> memref<4xf32> {
  return %x : memref<4xf32>
}

// -----

func.func @narrow(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{cannot compile the type 'tensor<4xf8E5M2FNUZ>'}}
  %small = arith.truncf %x : tensor<4xf32> to tensor<4xf8E5M2FNUZ>
  %y = arith.extf %small : tensor<4xf8E5M2FNUZ> to tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

!deep = tensor<1x1x1x1x1x1x1x1x1xf32>
// expected-error @below {{tensors of rank at most 8}}
func.func @deep(%x: !deep) -> !deep {
  return %x : !deep
}

// -----

// expected-error @below {{has a dimension larger than 536870912}}
func.func @long(%x: tensor<536870913xf32>) -> tensor<536870913xf32> {
  return %x : tensor<536870913xf32>
}

// -----

// expected-error @below {{@silent returns nothing}}
func.func @silent(%x: f32) {
  return
}

// -----

// expected-error @below {{two results are named 'out1'}}
func.func @twins(%x: f32) -> (f32 {attn.name = "out1"}, f32) {
  return %x, %x : f32, f32
}

// -----

func.func @foreign(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{cannot compile 'bufferization.alloc_tensor'}}
  %y = bufferization.alloc_tensor() copy(%x) : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @endless(%x: f32) -> f32 {
  // expected-error @below {{cannot compile a recursive call}}
  %y = call @endless(%x) : (f32) -> f32
  return %y : f32
}

// -----

func.func private @elsewhere(f32) -> f32

func.func @external(%x: f32) -> f32 {
  // expected-error @below {{@elsewhere must have a body of one block}}
  %y = call @elsewhere(%x) : (f32) -> f32
  return %y : f32
}

// -----

func.func @any_axis(%x: tensor<?x?xf32>, %axis: index) -> index {
  // expected-error @below {{unless its axis is a constant within the rank}}
  %size = tensor.dim %x, %axis : tensor<?x?xf32>
  return %size : index
}

// -----

func.func @size_from_data(%sizes: tensor<index>, %x: f32) -> tensor<?xf32> {
  // expected-error @below {{the size of a result must follow from the inputs' sizes and scalars}}
  %size = tensor.extract %sizes[] : tensor<index>
  %y = tensor.splat %x[%size] : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

func.func @branch_on_data(%flag: tensor<i1>, %x: tensor<4xf32>, %y: f32) -> tensor<4xf32> {
  %condition = tensor.extract %flag[] : tensor<i1>
  %empty = tensor.empty() : tensor<4xf32>
  %start = linalg.exp ins(%x : tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  // expected-error @below {{cannot depend on a tensor's data}}
  %result = scf.if %condition -> tensor<4xf32> {
    %filled = linalg.fill ins(%y : f32) outs(%start : tensor<4xf32>) -> tensor<4xf32>
    scf.yield %filled : tensor<4xf32>
  } else {
    scf.yield %start : tensor<4xf32>
  }
  return %result : tensor<4xf32>
}

// -----

func.func @elided() -> tensor<2xf32> {
  // expected-error @below {{the file does not hold its data}}
  %weights = arith.constant dense_resource<__elided__> : tensor<2xf32>
  return %weights : tensor<2xf32>
}
