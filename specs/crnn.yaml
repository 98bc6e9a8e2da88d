name: CRNN
description: Reads a line of text; convolutions turn the image into 26 columns, and LSTMs label each
convention: pytorch
input: [1, 32, 100]

blocks:
  normed_conv:
    args: {filters: null, kernel: 3, padding: 1}
    layers:
      - {type: conv, name: conv, filters: $filters, kernel: $kernel, padding: $padding}
      - {type: batchnorm, name: norm, activation: relu}

layers:
  - {type: conv, filters: 64, kernel: 3, padding: 1, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: conv, filters: 128, kernel: 3, padding: 1, activation: relu}
  - {type: maxpool, kernel: 2}
  - {type: normed_conv, name: conv3, filters: 256}
  - {type: conv, name: conv4, filters: 256, kernel: 3, padding: 1, activation: relu}
  # These two pools halve the height and keep the width, so that narrow letters survive.
  - {type: maxpool, kernel: 2, stride: [2, 1], padding: [0, 1]}
  - {type: normed_conv, name: conv5, filters: 512}
  - {type: conv, name: conv6, filters: 512, kernel: 3, padding: 1, activation: relu}
  - {type: maxpool, kernel: 2, stride: [2, 1], padding: [0, 1]}
  - {type: normed_conv, name: conv7, filters: 512, kernel: 2, padding: 0}
  - {type: reshape, name: columns, shape: [512, -1]}
  - {type: permute, name: steps, axes: [2, 1]}
  - {type: lstm, units: 256, bidirectional: true}
  - {type: dense, units: 256}
  - {type: lstm, units: 256, bidirectional: true}
  - {type: dense, name: letters, units: 37}
expect: {shape: [26, 37], params: 8331301, macs: 705143808}
