name: operators
convention: keras
layers:
  - {type: input, name: image, shape: [6, 4, 3]}
  - {type: slice, name: get_item_axis3, channels: [2, 3]}
  - {type: reshape, name: get_item, shape: [6, 4]}
  - {type: slice, name: get_item_1_axis3, from: image, channels: [1, 2]}
  - {type: reshape, name: get_item_1, shape: [6, 4]}
  - {type: slice, name: get_item_2_axis3, from: image, channels: [0, 1]}
  - {type: reshape, name: get_item_2, shape: [6, 4]}
  - {type: reshape, name: stack_item1, from: get_item, shape: [6, 4, 1]}
  - {type: reshape, name: stack_item2, from: get_item_1, shape: [6, 4, 1]}
  - {type: reshape, name: stack_item3, from: get_item_2, shape: [6, 4, 1]}
  - {type: concat, name: stack, from: [stack_item1, stack_item2, stack_item3]}
  - {type: rescale, name: add, offset: [-103.93900299072266, -116.77899932861328, -123.68000030517578]}
  - {type: rescale, name: true_divide, factor: 0.00392156862745098}
  - {type: depthwise_conv, name: depthwise, kernel: 3, padding: same}
  - {type: add, name: add_1, from: [true_divide, depthwise]}
  - {type: rescale, name: multiply, factor: 2}
  - {type: rescale, name: subtract, factor: -1, offset: 1}
  - {type: add, name: joined, from: [true_divide, subtract]}
  - {type: slice, name: get_item_3_axis1, channels: [1, null], axis: 1}
  - {type: slice, name: get_item_3, channels: [null, null], axis: 2, step: 2}
  - {type: leaky_relu, name: leaky_relu, alpha: 0.1}
  - {type: slice, name: split_part1, channels: [0, 1]}
  - {type: slice, name: split_part2, from: leaky_relu, channels: [1, 3]}
  - {type: concat, name: concatenate, from: [split_part2, split_part1]}
  - {type: reduce, name: mean, axis: 1}
  - {type: reshape, name: reshape, shape: [6]}
expect: {shape: [6], params: 30, macs: 648}
