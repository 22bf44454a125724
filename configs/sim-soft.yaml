# SIM with soft search (Pi et al., CIKM 2020).
model:
  towers:
    long: {type: sim-soft, k: 100}
    short: {type: attention, length: 50}
history: {max_length: 10000}
loss: {click: 1.0, gsu: 1.0}
