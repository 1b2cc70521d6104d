"""Raw recordings: cut, labelled and transcribed into a work folder, whose metadata.csv the user may edit."""

from tunebook.audio.corpora.recordings.folder import home_of
from tunebook.audio.corpora.recordings.reading import read

__all__ = ["home_of", "read"]
