"""Synthesizing held-out sentences, scoring the speech, and comparing models."""
