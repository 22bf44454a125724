# TCAN (Du et al., 2022), reconstructed from a description in prose.
extends: tisasrec
model:
  towers:
    short: {pretrain_epochs: 2}
    long: {type: tcn, kernel: 3, dilations: [1, 2, 4], dropout: 0.5}
  head: {hidden: [128], dropout: 0.5}
features: {user_id: true}
train: {item2vec_epochs: 2}
