"""The build of `builtin:small`. `__main__.py` has its stages."""
