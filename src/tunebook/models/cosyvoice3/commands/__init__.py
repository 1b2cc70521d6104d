"""The recipe's commands: their flags, and what they print."""
