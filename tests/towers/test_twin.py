import torch

from tests.towers.equations import best_first, check


def twin(tower, items, ages, outcomes, candidate, extra=0.0):
    """The equations over any entries; `extra` is added to their scores."""
    scores = []
    for h, (w_h, w_q) in enumerate(zip(tower.w_h, tower.w_q, strict=True)):
        cross = torch.stack([ages @ tower.w_c[0, :, h], outcomes @ tower.w_c[1, :, h]], 1)
        inherent = (items @ w_h) @ (candidate @ w_q) / w_h.shape[1] ** 0.5
        scores.append(inherent + tower.config.cross_bias * (cross @ tower.beta[:, 0, h]) + extra)
    turns = [j for place in zip(*map(best_first, scores), strict=True) for j in place]
    chosen = list(dict.fromkeys(turns))[: tower.config.k]
    values = torch.cat([items, ages, outcomes], 1)[chosen]
    heads = [
        s[chosen].softmax(0) @ (values @ w_v) for s, w_v in zip(scores, tower.w_v, strict=True)
    ]
    return tower.w_o(torch.cat(heads))


def over_events(tower, row):
    return twin(tower, row.items, row.ages, row.outcomes, row.candidate)


def test_twin():
    check({"type": "twin", "k": 7}, over_events)


def test_twin_without_cross_features_in_the_score():
    check({"type": "twin", "k": 7, "cross_bias": False}, over_events)
