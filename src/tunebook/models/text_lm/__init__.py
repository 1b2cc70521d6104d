"""What the recipes for text share: their model source, data, perplexity and generation."""
