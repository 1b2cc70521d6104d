"""Read texts of any length aloud, with pauses at paragraphs and only one batch of speech in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.decoding import Decoded, Request
from tunebook.models.cosyvoice3.inference.segmentation import PARAGRAPH_PAUSE, paragraphs
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice

DRAWS = 3


class Passage(NamedTuple):
    """A segment of a text."""

    paragraph: int
    words: str
    request: Request


class Piece(NamedTuple):
    """A pause, or the speech of a segment or of a part of one."""

    text: int
    """The index of its text."""
    wave: np.ndarray
    words: str = ""
    """The whole segment's text. A pause has none."""
    decoded: Decoded | None = None
    """Only the piece that ends a segment has this."""


@dataclass(frozen=True)
class Narrator:
    """A voice with its settings, which mean the same as in `Synthesizer.speak`. It samples as its synthesizer does."""

    synthesizer: Synthesizer
    voice: Voice
    instruct: str | None = None
    seed: int = 0
    clean: bool = True
    pause: float = PARAGRAPH_PAUSE

    def passages(self, text: str) -> Iterator[Passage]:
        prompter, sampling = self.synthesizer.prompter, self.synthesizer.sampling
        for number, paragraph in enumerate(paragraphs(text, self.clean)):
            requests = prompter.requests(paragraph, self.voice, self.instruct, self.seed, sampling, self.clean)
            for words, request in zip(prompter.segments(paragraph, self.clean, self.voice), requests, strict=True):
                yield Passage(number, words, request)

    def silence(self, speed: float = 1) -> np.ndarray:
        return np.zeros(round(self.pause / speed * self.synthesizer.rate), np.float32)

    def speak(self, texts: Iterable[str], speed: float = 1, batch_size: int = 16) -> Iterator[Piece]:
        """Yield the texts' segments in order. A batch takes them from as many texts as it needs."""
        pending = ((index, passage) for index, text in enumerate(texts) for passage in self.passages(text))

        def pieces() -> Iterator[tuple[int, Piece]]:
            while batch := list(itertools.islice(pending, batch_size)):
                drawn = self._draw([passage.request for _, passage in batch])
                tokens = [segment.tokens for segment in drawn]
                waves = self.synthesizer.render_batch(tokens, [self.voice] * len(batch), speed=speed)
                for (index, passage), wave, segment in zip(batch, waves, drawn, strict=True):
                    yield passage.paragraph, Piece(index, wave, passage.words, segment)

        return self._with_pauses(pieces(), speed)

    def stream(self, text: str) -> Iterator[Piece]:
        """Yield speech while the LM is still decoding. What has been heard cannot be drawn again."""
        options: dict[str, Any] = {"instruct": self.instruct, "seed": self.seed, "clean": self.clean}

        def pieces() -> Iterator[tuple[int, Piece]]:
            for number, paragraph in enumerate(paragraphs(text, self.clean)):
                left = self.synthesizer.prompter.segments(paragraph, self.clean, self.voice)
                for speech in self.synthesizer.stream(paragraph, self.voice, **options):
                    yield number, Piece(0, speech.wave, left[0], *speech.segments)
                    del left[: len(speech.segments)]

        return self._with_pauses(pieces(), 1)

    def _draw(self, requests: Sequence[Request]) -> list[Decoded]:
        """Decode one batch, and what was cut off or empty again with other seeds. If all fail, the first draw stays."""
        decoder, sampling, size = self.synthesizer.decoder, self.synthesizer.sampling, len(requests)
        drawn = decoding.decode(decoder, requests, sampling, size)
        for attempt in range(1, DRAWS):
            failed = [row for row, segment in enumerate(drawn) if not is_whole(segment)]
            again = decoding.decode(decoder, [reseeded(requests[row], attempt) for row in failed], sampling, size)
            for row, segment in zip(failed, again, strict=True):
                if is_whole(segment):
                    drawn[row] = segment
        return drawn

    def _with_pauses(self, pieces: Iterable[tuple[int, Piece]], speed: float) -> Iterator[Piece]:
        """Put silence where a text's sound goes on in another paragraph. Each piece follows its paragraph's number."""
        text = paragraph = None
        for number, piece in pieces:
            if len(piece.wave):
                if piece.text == text and number != paragraph:
                    yield Piece(piece.text, self.silence(speed))
                text, paragraph = piece.text, number
            yield piece


def is_whole(segment: Decoded) -> bool:
    return bool(segment.tokens) and segment.stop_id is not None


def reseeded(request: Request, attempt: int) -> Request:
    return replace(request, seed=(*request.seed, attempt))
