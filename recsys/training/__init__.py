"""Shard, step and checkpoint: the only place that knows about ranks."""

from recsys import stack

stack.load()
