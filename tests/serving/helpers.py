import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np

RECSYS = [sys.executable, "-m", "recsys"]


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)


def differ(found, other):
    assert np.abs(np.subtract(found, other)).max() > 1e-5


def request_for(row):
    return {
        "user_id": row["user_id"],
        "timestamp": row["timestamp"],
        "candidates": [row["item_id"]],
    }


def post(client, route, body):
    response = client.post(f"/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def server_process(bundle, events):
    """`recsys serve` on a free port of the loopback, and a client of it."""
    command = [*RECSYS, "serve", bundle, "--port", "0", "--events", events]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (url := re.search(r"http://[\d.:]+", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            with httpx.Client(base_url=url[0], timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()
