"""Logs in, datasets, and the batches that models read."""
