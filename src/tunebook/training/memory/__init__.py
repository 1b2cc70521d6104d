"""Estimates of memory, and the batch size that fits."""
