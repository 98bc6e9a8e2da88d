name: DCGAN generator
description: Transposed convolutions that grow 100 random numbers into a 64×64 image
convention: pytorch
input: [100, 1, 1]

blocks:
  grow:
    args: {filters: null, stride: 2, padding: 1}
    layers:
      - {type: conv_transpose, name: up, filters: $filters, kernel: 4, stride: $stride, padding: $padding, bias: false}
      - {type: batchnorm, name: bn, activation: relu}

layers:
  - {type: grow, filters: 512, stride: 1, padding: 0}
  - {type: grow, filters: 256}
  - {type: grow, filters: 128}
  - {type: grow, filters: 64}
  - {type: conv_transpose, name: image, filters: 3, kernel: 4, stride: 2, padding: 1, bias: false, activation: tanh}
expect: {shape: [3, 64, 64], params: 3576704}
