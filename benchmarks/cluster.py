"""Time TWIN-V2's clustering on one core, and compare it with k-means run to convergence.

    python benchmarks/cluster.py

The items are generated, distinct and 64 wide: a mixture of Gaussians around 1,000 topics of
unequal popularity, or one Gaussian, which has no structure to find. All of a history is one
segment, the slowest case. Cosines are between an item and its cluster's centroid.
"""

import argparse
import time
from typing import get_args

import numpy as np
import torch

from recsys.ops.cluster import Split, cluster

WIDTH, GAMMA, TOPICS = 64, 20, 1000


def items(kind: str, count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((count, WIDTH), np.float32)
    if kind == "noise":
        return noise
    topics = rng.standard_normal((TOPICS, WIDTH), np.float32)
    return topics[(TOPICS * rng.random(count) ** 3).astype(int)] + 0.7 * noise


def centroids(points: torch.Tensor, labels: torch.Tensor, k: int) -> torch.Tensor:
    sums = points.new_zeros(k, WIDTH).index_add_(0, labels, points)
    return sums / labels.bincount(minlength=k)[:, None].clamp(min=1)


def converged(points: torch.Tensor, k: int) -> torch.Tensor:
    """Lloyd's algorithm on all points, from k-means++, until no label changes."""
    norms, picks = points.square().sum(1), [int(torch.randint(len(points), ()))]
    gaps = torch.full_like(norms, torch.inf)
    while len(picks) < k:
        last = picks[-1]
        gaps = gaps.minimum((norms - 2 * points @ points[last] + norms[last]).clamp(min=0))
        picks.append(int(gaps.multinomial(1)))
    centres, labels = points[picks], None
    while True:
        bias = -centres.square().sum(1) / 2
        new = torch.cat([bias.addmm(part, centres.T).argmax(1) for part in points.split(1024)])
        if labels is not None and new.equal(labels):
            return labels
        centres, labels = centroids(points, new, k), new


def recursive(points: torch.Tensor) -> list[torch.Tensor]:
    """The paper's recursion, with every k-means converged."""
    if len(points) <= GAMMA:
        return [points]
    labels = converged(points, max(2, int(len(points) ** 0.3)))
    return [part for label in labels.unique() for part in recursive(points[labels == label])]


def cosine(points: torch.Tensor, labels: torch.Tensor) -> float:
    centres = centroids(points, labels, int(labels.max()) + 1)
    return float(torch.cosine_similarity(points, centres[labels]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10**4, 10**5, 10**6])
    parser.add_argument("--splits", nargs="+", default=get_args(Split), choices=get_args(Split))
    parser.add_argument("--compare-to", type=int, default=10**5, help="the largest size to compare")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cluster(items("noise", 100), np.arange(100), np.array([0, 100]), GAMMA)  # compile

    print("| items | events | method | seconds | compression | largest | cosine |")
    print("|---" * 7 + "|")
    for kind in ("topics", "noise"):
        for size in arguments.sizes:
            vectors = items(kind, size)
            points, results = torch.from_numpy(vectors), {}
            for split in arguments.splits:
                began = time.perf_counter()
                found = cluster(vectors, np.arange(size), np.array([0, size]), GAMMA, split)
                seconds, sizes = time.perf_counter() - began, np.diff(found.bounds)
                results[split] = seconds, sizes, found.cosine @ sizes / size
            if size <= arguments.compare_to:
                began = time.perf_counter()
                parts = recursive(points)
                seconds, sizes = time.perf_counter() - began, np.array([len(p) for p in parts])
                labels = torch.from_numpy(np.repeat(np.arange(len(parts)), sizes))
                results["converged, recursive"] = seconds, sizes, cosine(torch.cat(parts), labels)
            if size <= arguments.compare_to // 10:  # its time grows with the square
                began = time.perf_counter()
                labels = converged(points, len(results[arguments.splits[0]][1]))
                seconds, sizes = time.perf_counter() - began, labels.unique(return_counts=True)[1]
                results["converged, flat"] = seconds, sizes, cosine(points, labels)
            for method, (seconds, sizes, similarity) in results.items():
                cells = (
                    f"{seconds:.3f} | {size / len(sizes):.1f} | {sizes.max()} | {similarity:.3f}"
                )
                print(f"| {kind} | {size:,} | {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
