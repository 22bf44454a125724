# DIN (Zhou et al., KDD 2018) over the last 100 events.
model:
  towers:
    recent: {type: din}
history: {max_length: 100}
