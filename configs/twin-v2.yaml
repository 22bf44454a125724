# TWIN-V2 (Si et al., CIKM 2024). Clusters shrink the older history about tenfold.
model:
  towers:
    long: {type: twin-v2, k: 100, heads: 4, gamma: 20}
    short: {type: attention, length: 50}
history: {max_length: 1000000}
