# SDIM (Cao et al., CIKM 2022), over about as many events as in its paper.
model:
  towers:
    long: {type: sdim, signatures: 16, bits: 3}
    short: {type: attention, length: 50}
history: {max_length: 1000}
