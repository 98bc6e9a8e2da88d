name: VGG-16
description: Thirteen 3×3 convolutions and three dense layers, for ImageNet
input: [224, 224, 3]
layers:
  - {type: conv, filters: 64, kernel: 3, padding: same, activation: relu, repeat: 2}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 128, kernel: 3, padding: same, activation: relu, repeat: 2}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 256, kernel: 3, padding: same, activation: relu, repeat: 3}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 512, kernel: 3, padding: same, activation: relu, repeat: 3}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 512, kernel: 3, padding: same, activation: relu, repeat: 3}
  - {type: maxpool, kernel: 2}
  - {type: flatten}
  - {type: dense, units: 4096, activation: relu}
  - {type: dropout, rate: 0.5}
  - {type: dense, units: 4096, activation: relu}
  - {type: dropout, rate: 0.5}
  - {type: softmax, units: 1000}
expect: {shape: [1000], params: 138357544, macs: 15470264320}
