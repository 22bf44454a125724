# CLSR (Zheng et al., WWW 2022).
model:
  towers:
    long: {type: clsr-long}
    short: {type: clsr-short}
  fusion: {type: clsr, project: false, gate_length: 250}
history: {max_length: 250}
loss: {click: 1.0, contrastive: 0.1}
train: {weight_decay: 0.01}
