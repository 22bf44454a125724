# SIM with hard search, keyed by a k-means of the item embeddings: a baseline of TWIN's papers.
model:
  towers:
    long: {type: sim-cluster, clusters: 1000, k: 100}
    short: {type: attention, length: 50}
history: {max_length: 10000}
