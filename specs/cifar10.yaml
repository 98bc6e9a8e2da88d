name: CIFAR-10
description: Three unpadded 3×3 convolutions for 32×32 photographs
input: [32, 32, 3]
layers:
  - {type: conv, filters: 32, kernel: 3, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 64, kernel: 3, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 64, kernel: 3, activation: relu}
  - {type: flatten}
  - {type: dense, units: 64, activation: relu}
  - {type: dense, units: 10}
expect: {shape: [10], params: 122570}
