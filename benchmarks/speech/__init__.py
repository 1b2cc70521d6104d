"""The proofs on `builtin:small`: that it speaks, and that fine-tuning makes a voice better."""
