name: Vision transformer
description: A small ViT; one convolution cuts the image into 64 patches, and attention mixes them
convention: pytorch
layout: channels_last
args: {width: 192, heads: 3, hidden: 768, depth: 6}
input: [32, 32, 3]

blocks:
  encoder:
    layers:
      - {type: layernorm, name: norm1}
      - {type: attention, name: attend, heads: $heads}
      - {type: add, name: mixed, from: [attend, input]}
      - {type: layernorm, name: norm2}
      - {type: dense, name: widen, units: $hidden, activation: gelu}
      - {type: dense, name: narrow, units: $width}
      - {type: add, name: sum, from: [narrow, mixed]}

layers:
  - {type: conv, name: patches, filters: $width, kernel: 4, stride: 4}
  - {type: reshape, name: steps, shape: [-1, $width]}
  - {type: parameter, name: token, shape: [1, $width]}
  - {type: concat, name: joined, from: [token, steps], axis: 1}
  - {type: parameter, name: positions, shape: [65, $width]}
  - {type: add, name: placed, from: [joined, positions]}
  - {type: encoder, name: blocks, repeat: $depth}
  - {type: layernorm, name: norm}
  - {type: slice, name: first, range: [0, 1], axis: 1}
  - {type: flatten}
  - {type: dense, name: head, units: 10}
expect: {shape: [10], params: 2693578, macs: 182849664}
