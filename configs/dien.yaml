# DIEN (Zhou et al., AAAI 2019) over the last 100 events.
model:
  towers:
    recent: {type: dien}
history: {max_length: 100}
loss: {click: 1.0, next_event: 1.0}
