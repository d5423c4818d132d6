// RUN: attn-opt %s --attn-tile --verify-diagnostics

!x = tensor<2x2x64x8xf32>

func.func @chunks(%x: !x, %size: index) -> !x {
  // expected-remark-re @+1 {{skips the key tiles outside the mask's intervals{{$}}}}
  %0 = attn.attention ins(%x, %x, %x : !x, !x, !x) captures(%size : index) outs(%x : !x) mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index, %n: index):
    %row = arith.divui %i, %n : index
    %column = arith.divui %j, %n : index
    %same = arith.cmpi eq, %row, %column : index
    attn.yield %same : i1
  } -> !x
  return %0 : !x
}

func.func @causal_and_padded(%x: !x, %keep: tensor<?xi1>) -> !x {
  // expected-remark @+1 {{intervals, and those inside that a test at run time finds hidden}}
  %0 = attn.attention ins(%x, %x, %x : !x, !x, !x) captures(%keep : tensor<?xi1>) outs(%x : !x) mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index, %table: !attn.table<1, i1>):
    %past = arith.cmpi sle, %j, %i : index
    %real = attn.read %table[%j : index] : !attn.table<1, i1>
    %both = arith.andi %past, %real : i1
    attn.yield %both : i1
  } -> !x
  return %0 : !x
}

func.func @dense(%x: !x, %bias: tensor<?x?x?xf32>) -> !x {
  // expected-remark @+1 {{skips no key tiles: the mask has a float for each head, query and key}}
  %0 = attn.attention ins(%x, %x, %x : !x, !x, !x) captures(%bias : tensor<?x?x?xf32>) outs(%x : !x) mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index, %table: !attn.table<3, f32>):
    %hidden = arith.constant 0xFF800000 : f32
    %term = attn.read %table[%h, %i, %j : index, index, index] : !attn.table<3, f32>
    %visible = arith.cmpf une, %term, %hidden : f32
    attn.yield %visible : i1
  } -> !x
  return %0 : !x
}

func.func @finite(%x: !x) -> !x {
  // expected-remark @+2 {{skips the key tiles outside the mask's intervals}}
  // expected-remark @+1 {{takes low finite scores for a mask, and redoes the rows}}
  %0 = attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %low = arith.constant -1.0e9 : f32
    %future = arith.cmpi sgt, %j, %i : index
    %score = arith.select %future, %low, %s : f32
    attn.yield %score : f32
  } -> !x
  return %0 : !x
}
