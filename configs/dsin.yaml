# DSIN (Feng et al., IJCAI 2019): the last 5 sessions among the last 1,000 events.
model:
  towers:
    sessions: {type: dsin, gap_minutes: 30, sessions: 5, events: 10}
history: {max_length: 1000}
