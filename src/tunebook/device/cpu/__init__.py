"""Tuning for the CPU: cores, the allocator and matmuls."""
