name: U-Net
description: An encoder and a decoder joined by skips, padded so that every pixel gets a class
convention: pytorch
input: [1, 256, 256]

blocks:
  double_conv:
    args: {filters: null}
    layers:
      - {type: conv, name: conv1, filters: $filters, kernel: 3, padding: 1, activation: relu}
      - {type: conv, name: conv2, filters: $filters, kernel: 3, padding: 1, activation: relu}
  decoder:
    args: {filters: null, skip: null}
    layers:
      - {type: conv_transpose, name: up, filters: $filters, kernel: 2, stride: 2}
      - {type: concat, name: join, from: [$skip, up]}
      - {type: double_conv, name: convs, filters: $filters}

layers:
  - {type: double_conv, name: enc1, filters: 64}
  - {type: maxpool, name: pool1}
  - {type: double_conv, name: enc2, filters: 128}
  - {type: maxpool, name: pool2}
  - {type: double_conv, name: enc3, filters: 256}
  - {type: maxpool, name: pool3}
  - {type: double_conv, name: enc4, filters: 512}
  - {type: maxpool, name: pool4}
  - {type: double_conv, name: bottom, filters: 1024}
  - {type: decoder, name: dec4, filters: 512, skip: enc4}
  - {type: decoder, name: dec3, filters: 256, skip: enc3}
  - {type: decoder, name: dec2, filters: 128, skip: enc2}
  - {type: decoder, name: dec1, filters: 64, skip: enc1}
  - {type: conv, name: output, filters: 2, kernel: 1}
expect: {shape: [2, 256, 256], params: 31030658, macs: 48096083968}
