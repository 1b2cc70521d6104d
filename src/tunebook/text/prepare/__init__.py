"""From a text corpus to TOK1 files."""
