"""The run's tokenizer and samples, which are those of any recipe for text."""

from tunebook.models.text_lm.data import DEMO_TEXT, check_named_tokenizer, default_tokenizer, load_data, with_demo_text

__all__ = ["DEMO_TEXT", "check_named_tokenizer", "default_tokenizer", "load_data", "with_demo_text"]
