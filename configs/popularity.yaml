# The items chosen most often in training, for everyone.
extends: sasrec
model:
  towers: {short: null, everyone: {type: popularity}}
  widths: {item: 4}
  head: {similarity: dot}
train: {table_lr: 0.05}
