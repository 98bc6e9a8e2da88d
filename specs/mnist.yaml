name: MNIST
description: Two small convolutions for 28×28 handwritten digits
input: [28, 28, 1]
layers:
  - {type: conv, filters: 8, kernel: 5, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 16, kernel: 5, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: flatten}
  - {type: dense, units: 128, activation: relu}
  - {type: dense, units: 64, activation: relu}
  - {type: dropout, rate: 0.5}
  - {type: softmax, units: 10}
expect: {shape: [10], params: 45226}
