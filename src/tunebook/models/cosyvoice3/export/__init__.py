"""From checkpoints to a model folder that stock CosyVoice loads."""
