"""The recipe's settings and presets. Imports no torch."""
