# GRU4Rec (Hidasi et al., ICLR 2016).
extends: sasrec
model:
  towers:
    short: {type: gru4rec, dropout: 0.5}
train: {table_lr: 0.05}
