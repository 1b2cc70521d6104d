"""One flat folder per model. Models never import each other."""
