name: LeNet-5
description: The classic digit classifier, on a 32×32 colour image
input: [32, 32, 3]
layers:
  - {type: conv, name: CONV1, filters: 6, kernel: 5, activation: relu}
  - {type: maxpool, name: POOL1}
  - {type: conv, name: CONV2, filters: 16, kernel: 5, activation: relu}
  - {type: maxpool, name: POOL2}
  - {type: dense, name: FC3, units: 120, activation: relu}
  - {type: dense, name: FC4, units: 84, activation: relu}
  - {type: softmax, name: Softmax, units: 10}
expect: {shape: [10], params: 62006, macs: 651720}
