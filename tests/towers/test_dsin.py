import math

import numpy as np
import pytest
import torch

from recsys.data.store import SECOND
from tests.bench import EPOCH, histories, requests
from tests.towers.equations import bench_of, check


def sessions_of(config, row):
    """Lists of events, the oldest session first."""
    sessions = []
    for j in range(len(row.times))[-(config.length or 10**6) :]:
        if not sessions or row.times[j] - row.times[j - 1] > config.gap_minutes * 60 * SECOND:
            sessions.append([])
        sessions[-1].append(j)
    return [session[-config.events :] for session in sessions[-config.sessions :]]


def encoding(tower, k, t, width):
    if tower.config.encoding == "bias":
        return tower.encoding.w_session[k] + tower.encoding.w_position[t] + tower.encoding.w_unit
    waves = [math.sin, math.cos]
    return torch.tensor([waves[c % 2](t / 10_000 ** (c // 2 * 2 / width)) for c in range(width)])


def session_interest(net, x):
    parts = (w(x).chunk(net.heads, 1) for w in (net.w_q, net.w_k, net.w_v))
    heads = [(q @ k.T / x.shape[1] ** 0.5).softmax(1) @ v for q, k, v in zip(*parts, strict=True)]
    x = net.norms[0](x + net.w_o(torch.cat(heads, 1)))
    return net.norms[1](x + net.feed_forward(x)).mean(0)


def lstm(net, inputs):
    h = c = torch.zeros_like(inputs[0])
    states = []
    for x in inputs:
        i, f, g, o = (net.w_x(x) + net.w_h(h)).chunk(4)
        i, f = (i + net.w_c[0] * c).sigmoid(), (f + net.w_c[1] * c).sigmoid()
        c = f * c + i * g.tanh()
        h = (o + net.w_c[2] * c).sigmoid() * c.tanh()
        states.append(h)
    return torch.stack(states)


def dsin(tower, row):
    sessions, width = sessions_of(tower.config, row), len(row.candidate)
    if not sessions:
        return row.candidate.new_zeros(tower.width)
    interests = []
    for k, session in zip(reversed(range(len(sessions))), sessions, strict=True):
        x = [row.events[j] + encoding(tower, k, t, width) for t, j in enumerate(session)]
        interests.append(session_interest(tower.extractor, torch.stack(x)))
    layers = [torch.stack(interests)]
    if tower.config.interaction:
        onward, backward = tower.lstm.directions
        layers += [torch.cat([lstm(onward, interests), lstm(backward, interests[::-1]).flip(0)], 1)]
    units = zip(layers, tower.units, strict=True)
    return torch.cat([(x @ w.weight @ row.candidate).softmax(0) @ x for x, w in units])


@pytest.mark.parametrize(
    "settings",
    [
        {"events": 4},
        {"encoding": "sinusoidal", "length": 12},
        {"interaction": False, "gap_minutes": 0.5, "heads": 8},
    ],
    ids=str,
)
def test_dsin(settings):
    check({"type": "dsin", **settings}, dsin)


def test_only_a_pause_of_more_than_the_gap_ends_a_session():
    bench, log = bench_of({"type": "dsin"}), histories([6])
    log.time[:] = EPOCH + np.cumsum([0, 0, 1800 * SECOND, 1800 * SECOND + 1, SECOND, SECOND])
    rows = requests(log, [1, 1], [log.time[4], 2 * EPOCH], [5, 5])  # the first is mid-session
    interest = bench.run(bench.batch(log, rows)).interests["it"]
    sessions = interest.attention.positions.view(2, 5, -1).tolist()
    sessions = [[[j for j in events if j >= 0] for events in row] for row in sessions]
    assert sessions == [[[3], [0, 1, 2], [], [], []], [[3, 4, 5], [0, 1, 2], [], [], []]]
    torch.testing.assert_close(interest.notes["sessions"][:, :2].sum(1), torch.ones(2))
    torch.testing.assert_close(interest.attention.weights.sum(2), torch.ones(2, 2))
