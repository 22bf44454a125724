# SIM with hard search (Pi et al., CIKM 2020). The index makes the length nearly free.
model:
  towers:
    long: {type: sim-hard, key: category, k: 100}
    short: {type: attention, length: 50}
history: {max_length: 1000000}
