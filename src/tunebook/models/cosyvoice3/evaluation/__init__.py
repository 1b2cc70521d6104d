"""Speaking held-out sentences, scoring them, and comparing models."""
