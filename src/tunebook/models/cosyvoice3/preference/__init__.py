"""Pairs of a better and a worse reading, for preference training."""
