name: C3D
description: A 3-D network for clips of 16 video frames, with the 487 classes of Sports-1M
convention: pytorch
dims: 3
input: [3, 16, 112, 112]
layers:
  - {type: conv, filters: 64, kernel: 3, padding: 1, activation: relu}
  - {type: maxpool, kernel: [1, 2, 2]}  # keeps every frame
  - {type: conv, filters: 128, kernel: 3, padding: 1, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 256, kernel: 3, padding: 1, activation: relu, repeat: 2}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 512, kernel: 3, padding: 1, activation: relu, repeat: 2}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 512, kernel: 3, padding: 1, activation: relu, repeat: 2}
  - {type: maxpool, kernel: 2, padding: [0, 1, 1]}
  - {type: flatten}
  - {type: dense, units: 4096, activation: relu}
  - {type: dropout}
  - {type: dense, units: 4096, activation: relu}
  - {type: dropout}
  - {type: dense, units: 487}
expect: {shape: [487], params: 79991015}
