"""What runs around a training step. Each job is an ordinary `TrainerCallback`."""
