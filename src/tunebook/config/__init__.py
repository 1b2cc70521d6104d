"""Settings: typed sections, read from a preset, then a file, then flags. Imports no torch."""
