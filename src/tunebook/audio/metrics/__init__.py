"""Metrics of speech: error rate, speaker similarity, and runaway or cut-off speech."""
