"""The networks and their weights: the LM, the flow, the vocoder, and the tokenizers."""
