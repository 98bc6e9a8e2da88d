name: Vertical edges
description: A 6×6 image, a vertical-edge filter and a max pool, with all their numbers
layers:
  - type: input
    name: input
    shape: [6, 6, 1]
    values:
      - [10, 10, 10, 0, 0, 0]
      - [10, 10, 10, 0, 0, 0]
      - [10, 10, 10, 0, 0, 0]
      - [10, 10, 10, 0, 0, 0]
      - [10, 10, 10, 0, 0, 0]
      - [10, 10, 10, 0, 0, 0]
  - type: conv
    name: edges
    filters: 1
    kernel: 3
    bias: false
    weights:
      - [1, 0, -1]
      - [1, 0, -1]
      - [1, 0, -1]
  - {type: maxpool, kernel: 2}
expect: {shape: [2, 2, 1], params: 9}
