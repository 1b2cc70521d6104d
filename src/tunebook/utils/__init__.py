"""Helpers that know neither a modality nor a model."""
