# TiSASRec (Li, Wang and McAuley, WSDM 2020).
extends: sasrec
model:
  towers:
    short: {positions: attention, intervals: true, max_interval: 256, dropout: 0.5}
train: {table_lr: 0.05}
