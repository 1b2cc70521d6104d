"""Speech corpora, decoding, features, slicing and transcription."""
