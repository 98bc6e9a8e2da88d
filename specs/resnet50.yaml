name: ResNet-50
description: Sixteen bottleneck blocks, with the stride on the 3×3 convolution as in torchvision
convention: pytorch
input: [3, 224, 224]

blocks:
  # Narrow the channels with a 1×1, filter with a 3×3, and widen them again.
  bottleneck:
    args: {width: null, out: null, stride: 1}
    layers:
      - {type: conv, filters: $width, kernel: 1, bias: false}
      - {type: batchnorm, name: bn1, activation: relu}
      - {type: conv, filters: $width, kernel: 3, stride: $stride, padding: 1, bias: false}
      - {type: batchnorm, name: bn2, activation: relu}
      - {type: conv, filters: $out, kernel: 1, bias: false}
      - {type: batchnorm, name: bn3}
  residual:
    args: {width: null, out: null}
    layers:
      - {type: bottleneck, name: main, width: $width, out: $out}
      - {type: add, name: add, from: [main, input], activation: relu}
  # The first block changes the shape, so its shortcut needs a 1×1 convolution to match.
  stage:
    args: {width: null, out: null, more: null, stride: 2}
    layers:
      - {type: bottleneck, name: main, width: $width, out: $out, stride: $stride}
      - {type: conv, name: shortcut, from: input, filters: $out, kernel: 1, stride: $stride, bias: false}
      - {type: batchnorm, name: shortcut_bn}
      - {type: add, name: add, from: [main, shortcut_bn], activation: relu}
      - {type: residual, name: res, width: $width, out: $out, repeat: $more}

layers:
  - {type: conv, name: conv1, filters: 64, kernel: 7, stride: 2, padding: 3, bias: false}
  - {type: batchnorm, name: bn1, activation: relu}
  - {type: maxpool, name: pool, kernel: 3, stride: 2, padding: 1}
  - {type: stage, name: stage1, width: 64, out: 256, more: 2, stride: 1}
  - {type: stage, name: stage2, width: 128, out: 512, more: 3}
  - {type: stage, name: stage3, width: 256, out: 1024, more: 5}
  - {type: stage, name: stage4, width: 512, out: 2048, more: 2}
  - {type: global_avgpool, name: avgpool}
  - {type: dense, name: fc, units: 1000}
expect: {shape: [1000], params: 25557032, macs: 4089184256}
