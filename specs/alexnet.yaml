name: AlexNet
description: The single-tower AlexNet, as torchvision has it
convention: pytorch
input: [3, 224, 224]
layers:
  - {type: conv, filters: 64, kernel: 11, stride: 4, padding: 2, activation: relu}
  - {type: maxpool, kernel: 3, stride: 2}
  - {type: conv, filters: 192, kernel: 5, padding: 2, activation: relu}
  - {type: maxpool, kernel: 3, stride: 2}
  - {type: conv, filters: 384, kernel: 3, padding: 1, activation: relu}
  - {type: conv, filters: 256, kernel: 3, padding: 1, activation: relu}
  - {type: conv, filters: 256, kernel: 3, padding: 1, activation: relu}
  - {type: maxpool, kernel: 3, stride: 2}
  - {type: adaptive_avgpool, size: 6}
  - {type: flatten}
  - {type: dropout}
  - {type: dense, units: 4096, activation: relu}
  - {type: dropout}
  - {type: dense, units: 4096, activation: relu}
  - {type: dense, units: 1000}
expect: {shape: [1000], params: 61100840, macs: 714188480}
