# SASRec (Kang and McAuley, ICDM 2018), with a softmax. The other next-item presets extend it.
model:
  towers:
    short: {type: sasrec, layers: 2, dropout: 0.25}
  head: {type: next-item, hidden: [], similarity: cosine}
  widths: {item: 64}
  init_scale: 0.05
features: {user_id: false}
history: {max_length: 50, events: positive}
train: {epochs: 40, rows_per_history: 64, validations_per_epoch: 0.5, patience: 3, table_lr: 0.1}
