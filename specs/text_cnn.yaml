name: Text CNN
description: Filters three, four and five words wide, side by side, over the embeddings of a sentence
convention: keras
dims: 1
input: [100]

blocks:
  phrases:
    args: {words: null}
    layers:
      - {type: conv, name: conv, filters: 100, kernel: $words, activation: relu}
      - {type: global_maxpool, name: best}

layers:
  - {type: embedding, name: embed, units: 128, vocabulary: 10000}
  - {type: phrases, name: three, words: 3, from: embed}
  - {type: phrases, name: four, words: 4, from: embed}
  - {type: phrases, name: five, words: 5, from: embed}
  - {type: concat, from: [three, four, five]}
  - {type: dropout, rate: 0.5}
  - {type: softmax, units: 2}
expect: {shape: [2], params: 1434502, macs: 14874200}
