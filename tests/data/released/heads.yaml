name: Heads
convention: pytorch
ignore: [unused-layer]
input: [3, 8, 8]
layers:
  - {type: conv, name: trunk, filters: 8, kernel: 3, in_channels: 3}
  - {type: relu, name: relu}
  - {type: conv, name: boxes, filters: 4, kernel: 1, in_channels: 8}
  - {type: global_avgpool, name: global_avgpool, from: relu}
  - {type: dense, name: scores, units: 2, in_features: 8}
  - {type: identity, name: output}
  - {type: identity, name: output_2, from: boxes}
  - {type: identity, name: output_3, from: relu}
expect: {shape: [8, 6, 6], params: 278, macs: 8944}
