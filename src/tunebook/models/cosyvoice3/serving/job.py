"""From one client's text to its waves, with the LM's batch shared."""

import functools
from collections.abc import AsyncGenerator

import numpy as np

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.inference.narration import Narrator, is_whole
from tunebook.models.cosyvoice3.serving.batcher import Batcher, Reading
from tunebook.utils.console import warn

_SILENT_SECONDS = 0.25


class Job:
    """One text. Making it checks and tokenizes the text, and needs no network."""

    def __init__(self, narrator: Narrator, text: str, speed: float) -> None:
        self._narrator, self._speed = narrator, speed
        self._segments = [(paragraph, Reading(request)) for paragraph, _, request in narrator.passages(text)]

    def usage(self) -> dict[str, int]:
        """Count the text tokens that the LM was given, and the speech tokens that were spoken."""
        given = sum(int((~reading.request.is_speech).sum()) for _, reading in self._segments)
        spoken = sum(len(reading.decoded.tokens) for _, reading in self._segments)
        return {"input_tokens": given, "output_tokens": spoken, "total_tokens": given + spoken}

    async def waves(self, batcher: Batcher, stream: bool) -> AsyncGenerator[np.ndarray]:
        """Yield the speech. A wave is rendered only once the last was taken, and closing this ends all the work.

        With `stream`, the first segment comes in pieces. The others are decoded while it plays, and are rendered whole,
        which costs less and lets them be drawn again."""
        synthesizer, voice = self._narrator.synthesizer, self._narrator.voice
        if not self._segments:  # chat clients cut a reply at punctuation, and send a lone "..." or emoji too
            yield np.zeros(round(_SILENT_SECONDS * synthesizer.rate), np.float32)
            return
        readings, heard = [reading for _, reading in self._segments], None
        render = functools.partial(synthesizer.render, voice=voice, speed=self._speed)
        try:
            if stream and self._speed == 1:
                readings[0].pieces = synthesizer.piece_renderer(voice, batcher.size)
            held_back = readings[1:] if stream else []  # their prefills would delay the first sound
            for reading in readings[: len(readings) - len(held_back)]:
                batcher.add(reading)
            for paragraph, reading in self._segments:
                is_last = False
                while not is_last:
                    await batcher.wait(reading)
                    is_last = not reading.has_piece()
                    wave = await batcher.run(
                        reading.pieces.render if reading.pieces else render, reading.decoded.tokens
                    )
                    while held_back:
                        batcher.add(held_back.pop(0))
                    if len(wave):
                        if heard not in (None, paragraph):
                            yield self._narrator.silence(self._speed)
                        heard = paragraph
                        yield wave
                reading.pieces = None  # it holds the flow's keys and values
        finally:
            for reading in readings:
                batcher.remove(reading)
                reading.pieces = None
        if heard is None:
            raise UserError("the model stopped at once, and made no speech: try another seed")
        if faults := sum(not is_whole(reading.decoded) for reading in readings):
            warn(f"{faults} of the {len(readings)} segment(s) of a request were cut off, or empty")
