name: Activity recognition
description: A 1-D network for 128 steps of nine motion sensors; `--set width=32` resizes it
convention: keras
dims: 1
args: {width: 64}
input: [128, 9]
layers:
  - {type: conv, filters: $width, kernel: 5, padding: causal, activation: relu}
  - {type: conv, filters: $width, kernel: 3, dilation: 2, padding: causal, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: separable_conv, filters: $width, kernel: 3, padding: same, bias: false}
  - {type: batchnorm, activation: relu}
  - {type: global_avgpool}
  - {type: softmax, units: 6}
expect: {shape: [6], params: 20230, trainable: 20102}
