name: nested
convention: keras
dims: 1
ignore: [unused-layer]
layers:
  - {type: input, name: left, shape: [6, 2]}
  - {type: input, name: right, shape: [6, 2]}
  - {type: conv, name: tower.conv, from: left, filters: 2, kernel: 3, trainable: false}
  - {type: global_maxpool, name: tower.pool}
  - {type: conv, name: tower_call2.conv, from: right, shares: tower.conv}
  - {type: global_maxpool, name: tower_call2.pool}
  - {type: dense, name: twice, units: 2}
  - {type: dense, name: head.dense, units: 2}
  - {type: dense, name: twice_call2, shares: twice}
  - {type: subtract, name: gap, from: [tower.pool, twice_call2]}
  - {type: dense, name: last.dense, units: 1}
  - {type: identity, name: output, from: gap}
  - {type: identity, name: output_2, from: last.dense}
expect: {shape: [1], params: 29, trainable: 15, macs: 110}
