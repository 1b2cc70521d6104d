"""What differs between NPU, CUDA and CPU."""
