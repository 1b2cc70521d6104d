"""Text corpora: reading them, tokenizers, TOK1 files and training samples."""
