# TransRec (He, Kang and McAuley, RecSys 2017).
extends: bpr-mf
model:
  towers: {user: {type: transrec}}
  head: {similarity: distance}
