"""The three engines that generate WGSL: `pointwise`, `reduction` and `gemm`, over the pieces in `shader`."""
