# TWIN (Chang et al., KDD 2023).
model:
  towers:
    long: {type: twin, k: 100, heads: 4}
    short: {type: attention, length: 50}
history: {max_length: 10000}
