#!/usr/bin/env bash
# The runs behind docs/results.md. Run it again to go on after an interruption.
#
#     benchmarks/results.sh DATASETS OUT [PART]...
#
# DATASETS holds the prepared logs grocery, kuairand, movielens and beauty (leave-one-out).
set -euo pipefail
datasets=$1 out=$2
shift 2

baselines=(avg-pool din dien dsin clsr eta sdim sim-cluster sim-hard sim-soft twin twin-v2)
session_ablations=(
  dsin:model.towers.sessions.encoding=sinusoidal dsin:model.towers.sessions.interaction=false
  clsr:loss.contrastive=0 clsr:model.fusion.gate=0.5
)
search_ablations=(twin:model.towers.long.cross_bias=false sim-soft:loss.gsu=0)

compare() { # LOG FOLDER SEEDS ARGUMENTS...
  recsys compare "${@:4}" --data "$datasets/$1" --out "$out/$2" --seeds "$3"
}

small() {
  compare "$1" "$1" 3 hybrid
  compare "$1" "$1" 1 "${baselines[@]}" "${session_ablations[@]}" "${search_ablations[@]}"
}

kuairand() { small kuairand; }
movielens() { small movielens; }

grocery() {
  compare grocery grocery 3 hybrid
  compare grocery grocery 1 sim-soft twin sim-hard din
}

grocery-short() {
  compare grocery grocery-short 1 hybrid "${baselines[@]}" train.max_steps=300 \
    train.validation_rows=5000
}

generated() {
  if [ ! -d "$datasets/generated" ]; then
    recsys generate "$out/generated-log" --users 60 --events 10000 --items 20000
    recsys prepare "$out/generated-log" --out "$datasets/generated"
  fi
  compare generated generated 1 hybrid avg-pool din sim-hard sim-cluster eta sdim sim-soft twin \
    twin:history.max_length=100 "${search_ablations[@]}" twin-v2 \
    twin-v2:model.towers.long.{size_bias=false,split=binary,split=balanced} \
    train.max_steps=300 train.validation_rows=5000
}

beauty-short() {
  compare beauty beauty-short 1 popularity bpr-mf transrec gru4rec caser \
    sasrec:model.towers.short.dropout=0.5,train.table_lr=0.05 tisasrec tcan \
    tcan:model.towers.{long=null,short=null,short.pretrain_epochs=0} \
    tcan:model.towers.short.intervals=false,model.towers.long.intervals=false \
    train.epochs=4 train.precision=bfloat16 train.validation_rows=5000
}

additions() {
  local without=(hybrid:{model.towers.counts=null,model.head.cross=false,train.average_weights=false})
  for log in kuairand movielens; do
    compare "$log" "$log-additions" 1 hybrid "${without[@]}" --split valid
  done
  compare grocery grocery-additions 1 hybrid "${without[@]}" --split valid train.max_steps=300 \
    train.validation_rows=5000
}

parts=("$@")
[ $# -gt 0 ] || parts=(kuairand movielens grocery grocery-short generated beauty-short additions)
for part in "${parts[@]}"; do "$part"; done
