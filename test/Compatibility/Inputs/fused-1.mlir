#map = affine_map<(d0, d1, d2) -> (d2)>
#map1 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module {
  func.func @retention_layer(%arg0: tensor<?x?x256xf32>, %arg1: tensor<?x4x64x128xf32>, %arg2: index, %arg3: tensor<256x256xf32>, %arg4: tensor<256x256xf32>, %arg5: tensor<512x256xf32>, %arg6: tensor<512x256xf32>, %arg7: tensor<512xf32>, %arg8: tensor<512xf32>, %arg9: tensor<256x512xf32>) -> (tensor<?x?x256xf32>, tensor<?x4x64x128xf32>) {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?x?x256xf32>
    %c1 = arith.constant 1 : index
    %dim_0 = tensor.dim %arg0, %c1 : tensor<?x?x256xf32>
    %0 = tensor.empty(%dim, %dim_0) : tensor<?x?x512xf32>
    %c0_1 = arith.constant 0 : index
    %dim_2 = tensor.dim %arg0, %c0_1 : tensor<?x?x256xf32>
    %c1_3 = arith.constant 1 : index
    %dim_4 = tensor.dim %arg0, %c1_3 : tensor<?x?x256xf32>
    %1 = tensor.empty(%dim_2, %dim_4) : tensor<?x?x512xf32>
    %c1_5 = arith.constant 1 : index
    %dim_6 = tensor.dim %arg0, %c1_5 : tensor<?x?x256xf32>
    %c1_7 = arith.constant 1 : index
    %dim_8 = tensor.dim %arg0, %c1_7 : tensor<?x?x256xf32>
    %c0_9 = arith.constant 0 : index
    %dim_10 = tensor.dim %arg0, %c0_9 : tensor<?x?x256xf32>
    %c1_11 = arith.constant 1 : index
    %dim_12 = tensor.dim %arg0, %c1_11 : tensor<?x?x256xf32>
    %2 = tensor.empty(%dim_6) : tensor<?x2x64xf32>
    %cst = arith.constant dense<[1.000000e+00, 1.000000e+00, 0.74989420933245587, 0.74989420933245587, 0.56234132519034907, 0.56234132519034907, 0.42169650342858223, 0.42169650342858223, 0.31622776601683794, 0.31622776601683794, 0.23713737056616552, 0.23713737056616552, 0.17782794100389229, 0.17782794100389229, 0.1333521432163324, 0.1333521432163324, 1.000000e-01, 1.000000e-01, 0.074989420933245579, 0.074989420933245579, 0.056234132519034911, 0.056234132519034911, 0.042169650342858224, 0.042169650342858224, 0.031622776601683791, 0.031622776601683791, 0.023713737056616554, 0.023713737056616554, 0.017782794100389229, 0.017782794100389229, 0.013335214321633241, 0.013335214321633241, 1.000000e-02, 1.000000e-02, 0.0074989420933245579, 0.0074989420933245579, 0.005623413251903491, 0.005623413251903491, 0.0042169650342858229, 0.0042169650342858229, 0.0031622776601683794, 0.0031622776601683794, 0.0023713737056616554, 0.0023713737056616554, 0.0017782794100389228, 0.0017782794100389228, 0.0013335214321633241, 0.0013335214321633241, 1.000000e-03, 1.000000e-03, 7.4989420933245586E-4, 7.4989420933245586E-4, 5.623413251903491E-4, 5.623413251903491E-4, 4.2169650342858224E-4, 4.2169650342858224E-4, 3.1622776601683794E-4, 3.1622776601683794E-4, 2.3713737056616554E-4, 2.3713737056616554E-4, 1.7782794100389227E-4, 1.7782794100389227E-4, 1.333521432163324E-4, 1.333521432163324E-4]> : tensor<64xf64>
    %3 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst : tensor<64xf64>) outs(%2 : tensor<?x2x64xf32>) {
    ^bb0(%in: f64, %out: f32):
      %15 = linalg.index 1 : index
      %16 = linalg.index 2 : index
      %17 = linalg.index 0 : index
      %18 = arith.addi %17, %arg2 : index
      %c2 = arith.constant 2 : index
      %19 = arith.remui %16, %c2 : index
      %c0_42 = arith.constant 0 : index
      %20 = arith.cmpi eq, %19, %c0_42 : index
      %cst_43 = arith.constant 5.000000e-01 : f64
      %cst_44 = arith.constant 0.000000e+00 : f64
      %21 = arith.select %20, %cst_43, %cst_44 : f64
      %c0_45 = arith.constant 0 : index
      %22 = arith.cmpi eq, %15, %c0_45 : index
      %cst_46 = arith.constant 2.500000e-01 : f64
      %23 = arith.select %22, %cst_46, %21 : f64
      %cst_47 = arith.constant 0.15915494309189535 : f64
      %24 = arith.mulf %in, %cst_47 : f64
      %25 = arith.index_cast %18 : index to i64
      %26 = arith.sitofp %25 : i64 to f64
      %27 = arith.mulf %26, %24 : f64
      %28 = arith.addf %27, %23 : f64
      %29 = math.roundeven %28 : f64
      %30 = arith.subf %28, %29 : f64
      %31 = arith.truncf %30 : f64 to f32
      %cst_48 = arith.constant 2.500000e-01 : f32
      %32 = arith.cmpf olt, %cst_48, %31 : f32
      %cst_49 = arith.constant 5.000000e-01 : f32
      %33 = arith.subf %cst_49, %31 : f32
      %34 = arith.select %32, %33, %31 : f32
      %cst_50 = arith.constant -2.500000e-01 : f32
      %35 = arith.cmpf olt, %34, %cst_50 : f32
      %cst_51 = arith.constant -5.000000e-01 : f32
      %36 = arith.subf %cst_51, %34 : f32
      %37 = arith.select %35, %36, %34 : f32
      %cst_52 = arith.constant 6.28318548 : f32
      %38 = arith.mulf %37, %cst_52 : f32
      %39 = arith.mulf %38, %38 : f32
      %cst_53 = arith.constant 0.00641025649 : f32
      %40 = arith.mulf %39, %cst_53 : f32
      %cst_54 = arith.constant 1.000000e+00 : f32
      %41 = arith.subf %cst_54, %40 : f32
      %cst_55 = arith.constant 0.0090909088 : f32
      %42 = arith.mulf %39, %cst_55 : f32
      %43 = arith.mulf %41, %42 : f32
      %cst_56 = arith.constant 1.000000e+00 : f32
      %44 = arith.subf %cst_56, %43 : f32
      %cst_57 = arith.constant 0.013888889 : f32
      %45 = arith.mulf %39, %cst_57 : f32
      %46 = arith.mulf %44, %45 : f32
      %cst_58 = arith.constant 1.000000e+00 : f32
      %47 = arith.subf %cst_58, %46 : f32
      %cst_59 = arith.constant 0.0238095243 : f32
      %48 = arith.mulf %39, %cst_59 : f32
      %49 = arith.mulf %47, %48 : f32
      %cst_60 = arith.constant 1.000000e+00 : f32
      %50 = arith.subf %cst_60, %49 : f32
      %cst_61 = arith.constant 5.000000e-02 : f32
      %51 = arith.mulf %39, %cst_61 : f32
      %52 = arith.mulf %50, %51 : f32
      %cst_62 = arith.constant 1.000000e+00 : f32
      %53 = arith.subf %cst_62, %52 : f32
      %cst_63 = arith.constant 0.166666672 : f32
      %54 = arith.mulf %39, %cst_63 : f32
      %55 = arith.mulf %53, %54 : f32
      %cst_64 = arith.constant 1.000000e+00 : f32
      %56 = arith.subf %cst_64, %55 : f32
      %57 = arith.mulf %56, %38 : f32
      linalg.yield %57 : f32
    } -> tensor<?x2x64xf32>
    %c0_13 = arith.constant 0 : index
    %dim_14 = tensor.dim %arg0, %c0_13 : tensor<?x?x256xf32>
    %c1_15 = arith.constant 1 : index
    %dim_16 = tensor.dim %arg0, %c1_15 : tensor<?x?x256xf32>
    %4 = tensor.empty(%dim_14, %dim_16) : tensor<?x?x256xf32>
    %5:3 = attn.product ins(%arg0 : tensor<?x?x256xf32>) weights(%arg3, %arg5, %arg6 : tensor<256x256xf32>, tensor<512x256xf32>, tensor<512x256xf32>) rotation(interleaved by %3 : tensor<?x2x64xf32>) outs(%4, %0, %1 : tensor<?x?x256xf32>, tensor<?x?x512xf32>, tensor<?x?x512xf32>) {head_widths = array<i64: 64, 0, 0>, transpose_weights} epilogues {
    }, {
    }, {
    } -> tensor<?x?x256xf32>, tensor<?x?x512xf32>, tensor<?x?x512xf32>
    %expanded = tensor.expand_shape %5#1 [[0], [1], [2, 3]] output_shape [%dim_10, %dim_12, 4, 128] : tensor<?x?x512xf32> into tensor<?x?x4x128xf32>
    %c0_17 = arith.constant 0 : index
    %dim_18 = tensor.dim %arg0, %c0_17 : tensor<?x?x256xf32>
    %c1_19 = arith.constant 1 : index
    %dim_20 = tensor.dim %arg0, %c1_19 : tensor<?x?x256xf32>
    %expanded_21 = tensor.expand_shape %5#0 [[0], [1], [2, 3]] output_shape [%dim_18, %dim_20, 4, 64] : tensor<?x?x256xf32> into tensor<?x?x4x64xf32>
    %6 = tensor.empty(%dim_8) : tensor<?x2x64xf32>
    %cst_22 = arith.constant dense<[1.000000e+00, 1.000000e+00, 0.74989420933245587, 0.74989420933245587, 0.56234132519034907, 0.56234132519034907, 0.42169650342858223, 0.42169650342858223, 0.31622776601683794, 0.31622776601683794, 0.23713737056616552, 0.23713737056616552, 0.17782794100389229, 0.17782794100389229, 0.1333521432163324, 0.1333521432163324, 1.000000e-01, 1.000000e-01, 0.074989420933245579, 0.074989420933245579, 0.056234132519034911, 0.056234132519034911, 0.042169650342858224, 0.042169650342858224, 0.031622776601683791, 0.031622776601683791, 0.023713737056616554, 0.023713737056616554, 0.017782794100389229, 0.017782794100389229, 0.013335214321633241, 0.013335214321633241, 1.000000e-02, 1.000000e-02, 0.0074989420933245579, 0.0074989420933245579, 0.005623413251903491, 0.005623413251903491, 0.0042169650342858229, 0.0042169650342858229, 0.0031622776601683794, 0.0031622776601683794, 0.0023713737056616554, 0.0023713737056616554, 0.0017782794100389228, 0.0017782794100389228, 0.0013335214321633241, 0.0013335214321633241, 1.000000e-03, 1.000000e-03, 7.4989420933245586E-4, 7.4989420933245586E-4, 5.623413251903491E-4, 5.623413251903491E-4, 4.2169650342858224E-4, 4.2169650342858224E-4, 3.1622776601683794E-4, 3.1622776601683794E-4, 2.3713737056616554E-4, 2.3713737056616554E-4, 1.7782794100389227E-4, 1.7782794100389227E-4, 1.333521432163324E-4, 1.333521432163324E-4]> : tensor<64xf64>
    %7 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_22 : tensor<64xf64>) outs(%6 : tensor<?x2x64xf32>) {
    ^bb0(%in: f64, %out: f32):
      %15 = linalg.index 1 : index
      %16 = linalg.index 2 : index
      %17 = linalg.index 0 : index
      %18 = arith.addi %17, %arg2 : index
      %c2 = arith.constant 2 : index
      %19 = arith.remui %16, %c2 : index
      %c0_42 = arith.constant 0 : index
      %20 = arith.cmpi eq, %19, %c0_42 : index
      %cst_43 = arith.constant 5.000000e-01 : f64
      %cst_44 = arith.constant 0.000000e+00 : f64
      %21 = arith.select %20, %cst_43, %cst_44 : f64
      %c0_45 = arith.constant 0 : index
      %22 = arith.cmpi eq, %15, %c0_45 : index
      %cst_46 = arith.constant 2.500000e-01 : f64
      %23 = arith.select %22, %cst_46, %21 : f64
      %cst_47 = arith.constant 0.15915494309189535 : f64
      %24 = arith.mulf %in, %cst_47 : f64
      %25 = arith.index_cast %18 : index to i64
      %26 = arith.sitofp %25 : i64 to f64
      %27 = arith.mulf %26, %24 : f64
      %28 = arith.addf %27, %23 : f64
      %29 = math.roundeven %28 : f64
      %30 = arith.subf %28, %29 : f64
      %31 = arith.truncf %30 : f64 to f32
      %cst_48 = arith.constant 2.500000e-01 : f32
      %32 = arith.cmpf olt, %cst_48, %31 : f32
      %cst_49 = arith.constant 5.000000e-01 : f32
      %33 = arith.subf %cst_49, %31 : f32
      %34 = arith.select %32, %33, %31 : f32
      %cst_50 = arith.constant -2.500000e-01 : f32
      %35 = arith.cmpf olt, %34, %cst_50 : f32
      %cst_51 = arith.constant -5.000000e-01 : f32
      %36 = arith.subf %cst_51, %34 : f32
      %37 = arith.select %35, %36, %34 : f32
      %cst_52 = arith.constant 6.28318548 : f32
      %38 = arith.mulf %37, %cst_52 : f32
      %39 = arith.mulf %38, %38 : f32
      %cst_53 = arith.constant 0.00641025649 : f32
      %40 = arith.mulf %39, %cst_53 : f32
      %cst_54 = arith.constant 1.000000e+00 : f32
      %41 = arith.subf %cst_54, %40 : f32
      %cst_55 = arith.constant 0.0090909088 : f32
      %42 = arith.mulf %39, %cst_55 : f32
      %43 = arith.mulf %41, %42 : f32
      %cst_56 = arith.constant 1.000000e+00 : f32
      %44 = arith.subf %cst_56, %43 : f32
      %cst_57 = arith.constant 0.013888889 : f32
      %45 = arith.mulf %39, %cst_57 : f32
      %46 = arith.mulf %44, %45 : f32
      %cst_58 = arith.constant 1.000000e+00 : f32
      %47 = arith.subf %cst_58, %46 : f32
      %cst_59 = arith.constant 0.0238095243 : f32
      %48 = arith.mulf %39, %cst_59 : f32
      %49 = arith.mulf %47, %48 : f32
      %cst_60 = arith.constant 1.000000e+00 : f32
      %50 = arith.subf %cst_60, %49 : f32
      %cst_61 = arith.constant 5.000000e-02 : f32
      %51 = arith.mulf %39, %cst_61 : f32
      %52 = arith.mulf %50, %51 : f32
      %cst_62 = arith.constant 1.000000e+00 : f32
      %53 = arith.subf %cst_62, %52 : f32
      %cst_63 = arith.constant 0.166666672 : f32
      %54 = arith.mulf %39, %cst_63 : f32
      %55 = arith.mulf %53, %54 : f32
      %cst_64 = arith.constant 1.000000e+00 : f32
      %56 = arith.subf %cst_64, %55 : f32
      %57 = arith.mulf %56, %38 : f32
      linalg.yield %57 : f32
    } -> tensor<?x2x64xf32>
    %c0_23 = arith.constant 0 : index
    %dim_24 = tensor.dim %arg0, %c0_23 : tensor<?x?x256xf32>
    %c1_25 = arith.constant 1 : index
    %dim_26 = tensor.dim %arg0, %c1_25 : tensor<?x?x256xf32>
    %8 = tensor.empty(%dim_24, %dim_26) : tensor<?x?x256xf32>
    %9 = attn.product ins(%arg0 : tensor<?x?x256xf32>) weights(%arg4 : tensor<256x256xf32>) rotation(interleaved by %7 : tensor<?x2x64xf32>) outs(%8 : tensor<?x?x256xf32>) {head_widths = array<i64: 64>, transpose_weights} epilogues {
    } -> tensor<?x?x256xf32>
    %c0_27 = arith.constant 0 : index
    %dim_28 = tensor.dim %arg0, %c0_27 : tensor<?x?x256xf32>
    %c1_29 = arith.constant 1 : index
    %dim_30 = tensor.dim %arg0, %c1_29 : tensor<?x?x256xf32>
    %expanded_31 = tensor.expand_shape %9 [[0], [1], [2, 3]] output_shape [%dim_28, %dim_30, 4, 64] : tensor<?x?x256xf32> into tensor<?x?x4x64xf32>
    %cst_32 = arith.constant dense<[9.687500e-01, 9.843750e-01, 0.9921875, 0.99609375]> : tensor<4xf64>
    %c0_33 = arith.constant 0 : index
    %dim_34 = tensor.dim %arg0, %c0_33 : tensor<?x?x256xf32>
    %c1_35 = arith.constant 1 : index
    %dim_36 = tensor.dim %arg0, %c1_35 : tensor<?x?x256xf32>
    %c0_37 = arith.constant 0 : index
    %10 = tensor.empty(%dim_34, %dim_36) : tensor<?x?x4x128xf32>
    %11 = tensor.empty(%dim_34) : tensor<?x4x64x128xf32>
    %12:2 = attn.retention ins(%expanded_21, %expanded_31, %expanded : tensor<?x?x4x64xf32>, tensor<?x?x4x64xf32>, tensor<?x?x4x128xf32>) state(%arg1 : tensor<?x4x64x128xf32>) offset %c0_37 captures(%cst_32 : tensor<4xf64>) epilogue_captures(%arg7, %arg8, %5#2 : tensor<512xf32>, tensor<512xf32>, tensor<?x?x512xf32>) outs(%10, %11 : tensor<?x?x4x128xf32>, tensor<?x4x64x128xf32>) {key_layout = array<i64: 0, 2, 1, 3>, output_layout = array<i64: 0, 2, 1, 3>, query_layout = array<i64: 0, 2, 1, 3>, scale = 1.250000e-01 : f64, value_layout = array<i64: 0, 2, 1, 3>} decay {
    ^bb0(%arg10: index, %arg11: index, %arg12: index, %arg13: !attn.table<1, f64>):
      %cst_42 = arith.constant 0x7FC00000 : f32
      %cst_43 = arith.constant 0.000000e+00 : f64
      %cst_44 = arith.constant 5.000000e-01 : f64
      %cst_45 = arith.constant 1.000000e+00 : f64
      %15 = attn.read %arg13[%arg11 : index] : !attn.table<1, f64>
      %16 = arith.subf %15, %cst_45 : f64
      %17 = arith.truncf %16 : f64 to f32
      %18 = math.log1p %17 : f32
      %19 = arith.truncf %15 : f64 to f32
      %20 = math.log %19 : f32
      %21 = arith.cmpf olt, %15, %cst_44 : f64
      %22 = arith.select %21, %20, %18 : f32
      %23 = arith.cmpf olt, %cst_43, %15 : f64
      %24 = arith.cmpf ole, %15, %cst_45 : f64
      %25 = arith.andi %23, %24 : i1
      %26 = arith.select %25, %22, %cst_42 : f32
      %cst_46 = arith.constant -1.000000e+00 : f32
      %27 = arith.mulf %26, %cst_46 : f32
      %28 = arith.index_cast %arg12 : index to i64
      %29 = arith.sitofp %28 : i64 to f32
      %30 = arith.negf %27 : f32
      %31 = arith.mulf %29, %30 : f32
      %32 = math.exp %31 : f32
      %c0_47 = arith.constant 0 : index
      %33 = arith.cmpi eq, %arg12, %c0_47 : index
      %cst_48 = arith.constant 1.000000e+00 : f32
      %34 = arith.select %33, %cst_48, %32 : f32
      attn.yield %34 : f32
    } epilogue {
    ^bb0(%arg10: f32, %arg11: index, %arg12: index, %arg13: index, %arg14: index, %arg15: !attn.table<1, f32>, %arg16: !attn.table<1, f32>, %arg17: !attn.table<3, f32>):
      %15 = attn.normalize %arg10 {epsilon = 1.000000e-05 : f64, groups = 1 : i64}
      %c128 = arith.constant 128 : index
      %16 = arith.muli %arg12, %c128 : index
      %17 = arith.addi %16, %arg14 : index
      %18 = attn.read %arg15[%17 : index] : !attn.table<1, f32>
      %19 = arith.mulf %15, %18 : f32
      %20 = attn.read %arg16[%17 : index] : !attn.table<1, f32>
      %21 = arith.addf %19, %20 : f32
      %22 = attn.read %arg17[%arg11, %arg13, %17 : index, index, index] : !attn.table<3, f32>
      %cst_42 = arith.constant 1.000000e+00 : f32
      %23 = arith.negf %22 : f32
      %24 = math.exp %23 : f32
      %25 = arith.addf %24, %cst_42 : f32
      %26 = arith.divf %22, %25 : f32
      %27 = arith.mulf %26, %21 : f32
      attn.yield %27 : f32
    } -> tensor<?x?x4x128xf32>, tensor<?x4x64x128xf32>
    %collapsed = tensor.collapse_shape %12#0 [[0], [1], [2, 3]] : tensor<?x?x4x128xf32> into tensor<?x?x512xf32>
    %c0_38 = arith.constant 0 : index
    %dim_39 = tensor.dim %12#0, %c0_38 : tensor<?x?x4x128xf32>
    %c1_40 = arith.constant 1 : index
    %dim_41 = tensor.dim %12#0, %c1_40 : tensor<?x?x4x128xf32>
    %13 = tensor.empty(%dim_39, %dim_41) : tensor<?x?x256xf32>
    %14 = attn.product ins(%collapsed : tensor<?x?x512xf32>) weights(%arg9 : tensor<256x512xf32>) outs(%13 : tensor<?x?x256xf32>) {transpose_weights} epilogues {
    } -> tensor<?x?x256xf32>
    return %14, %12#1 : tensor<?x?x256xf32>, tensor<?x4x64x128xf32>
  }
}

