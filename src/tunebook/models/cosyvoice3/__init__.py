"""CosyVoice3, a text-to-speech model."""
