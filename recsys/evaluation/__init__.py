"""Metrics and reports from predictions."""
