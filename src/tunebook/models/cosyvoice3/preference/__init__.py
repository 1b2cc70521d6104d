"""Training on the model's own readings: pairs for DPO, and groups for GRPO."""
