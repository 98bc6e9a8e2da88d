name: Cat or dog
description: Three 2×2 feature maps, flattened and classified; small enough to follow by hand
layout: channels_first
classes: [cat, dog]
layers:
  - type: input
    name: input
    shape: [3, 2, 2]
    values:
      - [[5, 7], [3, 5]]
      - [[7, 9], [2, 1]]
      - [[6, 5], [3, 1]]
  - {type: flatten}
  - {type: dense, name: hidden, units: 4, activation: relu}
  - {type: softmax, name: output, units: 2}
expect: {shape: [2], params: 62}
