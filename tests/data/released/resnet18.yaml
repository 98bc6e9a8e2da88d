name: ResNet-18
description: Eight residual blocks of two 3×3 convolutions each
convention: pytorch
input: [3, 224, 224]

blocks:
  conv_bn:
    args: {filters: null, kernel: 3, stride: 1, padding: 1}
    layers:
      - {type: conv, name: conv, filters: $filters, kernel: $kernel, stride: $stride, padding: $padding, bias: false}
      - {type: batchnorm, name: bn}
  residual:
    args: {filters: null}
    layers:
      - {type: conv_bn, name: a, filters: $filters, activation: relu}
      - {type: conv_bn, name: b, filters: $filters}
      - {type: add, name: add, from: [b, input], activation: relu}
  downsampling:
    args: {filters: null}
    layers:
      - {type: conv_bn, name: a, filters: $filters, stride: 2, activation: relu}
      - {type: conv_bn, name: b, filters: $filters}
      - {type: conv_bn, name: shortcut, from: input, filters: $filters, kernel: 1, stride: 2, padding: 0}
      - {type: add, name: add, from: [b, shortcut], activation: relu}
  stage:
    args: {filters: null}
    layers:
      - {type: downsampling, name: down, filters: $filters}
      - {type: residual, name: keep, filters: $filters}

layers:
  - {type: conv_bn, name: stem, filters: 64, kernel: 7, stride: 2, padding: 3, activation: relu}
  - {type: maxpool, name: pool, kernel: 3, stride: 2, padding: 1}
  - {type: residual, name: stage1, filters: 64, repeat: 2}
  - {type: stage, name: stage2, filters: 128}
  - {type: stage, name: stage3, filters: 256}
  - {type: stage, name: stage4, filters: 512}
  - {type: global_avgpool, name: avgpool}
  - {type: dense, name: fc, units: 1000}
expect: {shape: [1000], params: 11689512, macs: 1814073344}
