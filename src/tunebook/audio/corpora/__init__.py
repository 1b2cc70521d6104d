"""Speech corpora in the layouts that people have, each read into the same record."""

from tunebook.audio.clip import Corpus
from tunebook.audio.corpora.reading import read_corpus

__all__ = ["Corpus", "read_corpus"]
