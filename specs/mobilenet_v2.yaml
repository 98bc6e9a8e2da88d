name: MobileNetV2
description: Inverted residual blocks of depthwise convolutions, for phones
convention: pytorch
input: [3, 224, 224]

blocks:
  # Widen the channels, filter each by itself, and narrow them with no activation.
  inverted:
    args: {wide: null, out: null, stride: 1}
    layers:
      - {type: conv, name: expand, filters: $wide, kernel: 1, bias: false}
      - {type: batchnorm, name: bn1, activation: relu6}
      - {type: depthwise_conv, name: filter, kernel: 3, stride: $stride, padding: 1, bias: false}
      - {type: batchnorm, name: bn2, activation: relu6}
      - {type: conv, name: project, filters: $out, kernel: 1, bias: false}
      - {type: batchnorm, name: bn3}
  residual:
    args: {wide: null, out: null}
    layers:
      - {type: inverted, name: main, wide: $wide, out: $out}
      - {type: add, name: add, from: [main, input]}

# `wide` is six times the channels that arrive.
layers:
  - {type: conv, name: stem, filters: 32, kernel: 3, stride: 2, padding: 1, bias: false}
  - {type: batchnorm, activation: relu6}
  - {type: depthwise_conv, name: filter, kernel: 3, padding: 1, bias: false}
  - {type: batchnorm, activation: relu6}
  - {type: conv, name: project, filters: 16, kernel: 1, bias: false}
  - {type: batchnorm}
  - {type: inverted, wide: 96, out: 24, stride: 2}
  - {type: residual, wide: 144, out: 24}
  - {type: inverted, wide: 144, out: 32, stride: 2}
  - {type: residual, wide: 192, out: 32, repeat: 2}
  - {type: inverted, wide: 192, out: 64, stride: 2}
  - {type: residual, wide: 384, out: 64, repeat: 3}
  - {type: inverted, wide: 384, out: 96}
  - {type: residual, wide: 576, out: 96, repeat: 2}
  - {type: inverted, wide: 576, out: 160, stride: 2}
  - {type: residual, wide: 960, out: 160, repeat: 2}
  - {type: inverted, wide: 960, out: 320}
  - {type: conv, name: head, filters: 1280, kernel: 1, bias: false}
  - {type: batchnorm, activation: relu6}
  - {type: global_avgpool, name: avgpool}
  - {type: dropout, rate: 0.2}
  - {type: dense, name: fc, units: 1000}
expect: {shape: [1000], params: 3504872, macs: 300774272}
