# The mean of the last 100 events.
model:
  towers:
    recent: {type: avg-pool}
history: {max_length: 100}
