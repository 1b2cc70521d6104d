"""Ranks, and the engines' state across them."""
