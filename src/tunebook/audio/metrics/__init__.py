"""Scores of speech: error rate, similarity and their verdict."""
