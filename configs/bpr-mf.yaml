# Matrix factorisation, the model of BPR (Rendle et al., UAI 2009).
extends: sasrec
model:
  towers: {short: null, user: {type: bpr-mf}}
  widths: {user: 64}
features: {user_id: true}
train: {table_lr: 0.05}
