name: SegNet
description: VGG-16's convolutions, then their mirror image, which grows by undoing each max pool
convention: pytorch
input: [3, 360, 480]

blocks:
  unit:
    args: {filters: null}
    layers:
      - {type: conv, name: conv, filters: $filters, kernel: 3, padding: 1}
      - {type: batchnorm, name: norm, activation: relu}

layers:
  - {type: unit, name: enc1, filters: 64, repeat: 2}
  - {type: maxpool, name: pool1}
  - {type: unit, name: enc2, filters: 128, repeat: 2}
  - {type: maxpool, name: pool2}
  - {type: unit, name: enc3, filters: 256, repeat: 3}
  - {type: maxpool, name: pool3}
  - {type: unit, name: enc4, filters: 512, repeat: 3}
  - {type: maxpool, name: pool4}
  - {type: unit, name: enc5, filters: 512, repeat: 3}
  - {type: maxpool, name: pool5}
  - {type: max_unpool, name: unpool5, like: pool5}
  - {type: unit, name: dec5, filters: 512, repeat: 3}
  - {type: max_unpool, name: unpool4, like: pool4}
  - {type: unit, name: dec4, filters: 512, repeat: 2}
  - {type: unit, name: narrow4, filters: 256}
  - {type: max_unpool, name: unpool3, like: pool3}
  - {type: unit, name: dec3, filters: 256, repeat: 2}
  - {type: unit, name: narrow3, filters: 128}
  - {type: max_unpool, name: unpool2, like: pool2}
  - {type: unit, name: dec2, filters: 128}
  - {type: unit, name: narrow2, filters: 64}
  - {type: max_unpool, name: unpool1, like: pool1}
  - {type: unit, name: dec1, filters: 64}
  - {type: conv, name: output, filters: 12, kernel: 3, padding: 1}
expect: {shape: [12, 360, 480], params: 29449932, macs: 106387292160}
