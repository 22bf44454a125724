#!/bin/bash
# Train one model on two "hosts": network namespaces, made here and joined by a virtual cable.
# They are private and end with the script, which needs no root where user namespaces are allowed.
#
#     scripts/two_hosts.sh DATASET RUN [KEY=VALUE]...      with the environment's bin/ on PATH
set -euo pipefail

if [ $# -lt 2 ]; then
    echo "usage: $0 DATASET RUN [KEY=VALUE]..." >&2
    exit 2
fi
if [ "$1" != --inside ]; then
    exec unshare --user --map-root-user --net --uts bash "$0" --inside "$@"
fi
data=$2 run=$3
shift 3

export TORCH_CPP_LOG_LEVEL=ERROR  # torch warns that it finds no name service

# This shell is the first host. A sleeping process holds the second.
unshare --net --uts sleep infinity &
holder=$!
trap 'kill $(jobs -p) 2>/dev/null' EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add cable type veth peer name cable netns $holder

host() {
    local node=$1 pid=$2
    shift 2
    local enter=(nsenter --target "$pid" --net --uts)
    "${enter[@]}" hostname "10.0.0.$((node + 1))"  # there is no name service to look a name up in
    "${enter[@]}" ip address add "10.0.0.$((node + 1))/24" dev cable
    "${enter[@]}" ip link set cable up
    "${enter[@]}" ip link set lo up
    OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=cable NCCL_SOCKET_IFNAME=cable exec "${enter[@]}" \
        torchrun --nnodes 2 --node-rank "$node" --master-addr 10.0.0.1 --master-port 29500 \
        -m recsys train hybrid --data "$data" --out "$run" train.max_steps=20 "$@"
}

host 0 $$ "$@" &
first=$!
host 1 $holder "$@" &
second=$!
wait $first
wait $second
awk '$1 == "cable:" { printf "%.1f MB crossed the cable\n", ($2 + $10) / 1e6 }' /proc/net/dev
