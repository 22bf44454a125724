#!/usr/bin/env bash
# Install the last commit with plain pip into a new environment outside the checkout, then run a
# small job there, from a log to scores, with a preset and the TorchX component.
#
#     scripts/check_install.sh [wheel] [git]      # both, unless one is named
#
# Each environment takes about 8 GB in TMPDIR, and is deleted afterwards.
set -euo pipefail

repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$repository" "$scratch/clone"

for source in ${*:-wheel git}; do
    mkdir "$scratch/$source"
    cd "$scratch/$source"
    "${PYTHON:-python3}" -m venv env
    case $source in
        wheel)
            env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$scratch/clone"
            env/bin/pip install --quiet dist/*.whl
            ;;
        git) env/bin/pip install --quiet "git+file://$scratch/clone" ;;
        *) echo "expected wheel or git, not '$source'" >&2; exit 2 ;;
    esac
    env/bin/pip check

    env/bin/recsys generate log --users 200 --events 100 --items 500
    env/bin/recsys prepare log/events.parquet --items log/items.parquet --out dataset
    env/bin/recsys train sim-soft --data dataset --out alone train.max_steps=10
    env/bin/torchx run -s local_cwd recsys.train -j 1x2 -- \
        sim-soft --data dataset --out run train.max_steps=10
    env/bin/recsys evaluate run
    env/bin/recsys export run --out bundle
    env/bin/python "$scratch/clone/scripts/demo_requests.py" log |
        env/bin/recsys score bundle - | grep '"scores"'

    cd "$scratch"
    rm -rf "${scratch:?}/$source"
    echo "$source: passed"
done
