"""The benchmark suite.

A section (in `targets`, `sweeps`, `commands` or `growth`) builds tables of results that it asks of
a `Bench`. The bench reads them from its file, or has `Jobs` measure them, each in a new process.
Only `operations`, `work` and `writing` import torch or Polars, and only those processes import
them: a child's peak memory would otherwise include this one's.
"""
