# SIM's lifelong search and DSIN's sessions, joined by CLSR's gate and contrastive loss; and beside
# them, counts and recency of the events that match the candidate.
model:
  towers:
    long: {type: sim-soft, k: 100}
    short: {type: dsin}
    counts: {type: counts}
  fusion: {type: clsr, keep: true}
  head: {cross: true}
  init_scale: 0.03
history: {max_length: 10000}
loss: {click: 1.0, gsu: 0.3, contrastive: 0.01}
train: {average_weights: true, patience: 2}
