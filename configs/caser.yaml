# Caser (Tang and Wang, WSDM 2018).
extends: sasrec
model:
  towers:
    short: {type: caser, length: 5, dropout: 0.5}
features: {user_id: true}
train: {table_lr: 0.05}
