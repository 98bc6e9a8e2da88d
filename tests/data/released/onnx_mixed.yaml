name: keras_jax_mixed
convention: pytorch
layout: channels_last
input: [20, 24, 3]
layers:
  - {type: rescale, name: rescale, factor: 0.003921569}
  - {type: conv, name: conv, filters: 8, kernel: 3, stride: 2, padding: [[0, 1], [0, 1]], in_channels: 3}
  - {type: relu, name: relu}
  - {type: scale, name: scale, bias: true}
  - {type: conv, name: conv_2, filters: 8, kernel: 3, padding: 1, bias: false, in_channels: 8, groups: 8}
  - {type: conv, name: conv_3, filters: 8, kernel: 1, in_channels: 8}
  - {type: gelu, name: gelu}
  - {type: layernorm, name: layernorm, axis: 3, eps: 0.001}
  - {type: add, name: add, from: [scale, layernorm]}
  - {type: conv, name: conv_4, filters: 8, kernel: 3, padding: 1, in_channels: 8, groups: 8}
  - {type: hardswish, name: hardswish}
  - {type: groupnorm, name: groupnorm, groups: 2, eps: 0.001}
  - {type: global_avgpool, name: global_avgpool}
  - {type: dense, name: dense, units: 8, in_features: 8}
  - {type: sigmoid, name: sigmoid}
  - {type: reshape, name: reshape, shape: [1, 1, 8]}
  - {type: multiply, name: multiply, from: [groupnorm, reshape]}
  - {type: maxpool, name: maxpool}
  - {type: conv_transpose, name: conv_transpose, filters: 4, kernel: 3, stride: 2, padding: [[0, 1], [0, 1]], in_channels: 8}
  - {type: silu, name: silu}
  - {type: upsample, name: upsample, from: maxpool}
  - {type: concat, name: concat, from: [upsample, silu]}
  - {type: pad, name: pad}
  - {type: slice, name: slice, channels: [2, 10], axis: 1}
  - {type: slice, name: slice_2, channels: [2, 12], axis: 2}
  - {type: prelu, name: prelu, num_parameters: 12}
  - {type: avgpool, name: avgpool, kernel: 3, stride: 2, padding: [[0, 1], [0, 1]], count_include_pad: false}
  - {type: flatten, name: flatten}
  - {type: dense, name: dense_2, units: 10, in_features: 240}
expect: {shape: [10], params: 3282, macs: 61984}
