# SASRec (Kang and McAuley, ICDM 2018), trained with a softmax. The other next-item presets extend it.
model:
  towers:
    short: {type: sasrec, layers: 2, dropout: 0.5}
  head: {type: next-item, hidden: []}
  widths: {item: 64}
  init_scale: 0.02
features: {user_id: false}
history: {max_length: 50, events: positive}
train: {epochs: 30, rows_per_history: 64, validations_per_epoch: 1, patience: 3}
