import torch.nn.functional as F

from tests.towers.equations import best_first, check
from tests.towers.test_sim import exact_search


def differing_bits(tower, row):
    """[T, bits]"""
    planes = tower.hash.planes
    return (row.items @ planes > 0) != (row.candidate @ planes > 0)


def test_eta():
    def equations(tower, row):
        distances = differing_bits(tower, row).sum(1)
        return exact_search(tower.esu, row, best_first(-distances.double())[:5])

    check({"type": "eta", "k": 5, "bits": 12}, equations)


def test_sdim():
    def equations(tower, row):
        signatures = differing_bits(tower, row).split(tower.config.bits, 1)
        sums = [row.events[~differs.any(1)].sum(0) for differs in signatures]
        return sum(F.normalize(each, dim=0) for each in sums) / len(sums)

    check({"type": "sdim"}, equations)
