# ETA (Chen et al., 2021).
model:
  towers:
    long: {type: eta, k: 100, bits: 64}
    short: {type: attention, length: 50}
history: {max_length: 10000}
