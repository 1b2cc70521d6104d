"""One LM batch for all clients. A segment joins it as soon as there is room, and leaves when it ends or is unwanted."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from tunebook.models.cosyvoice3.inference.decoding import Decoded, Request, RollingBatch
from tunebook.models.cosyvoice3.inference.narration import DRAWS, is_whole, reseeded
from tunebook.models.cosyvoice3.inference.streaming import PieceRenderer
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer

T = TypeVar("T")

_TURN = 25
"""The most tokens that the LM draws before a waiting render gets the thread: a second of speech."""


@dataclass(eq=False)
class Reading:
    """A segment that is being decoded. With `pieces`, it is streamed."""

    request: Request
    pieces: PieceRenderer | None = None
    decoded: Decoded = field(default_factory=Decoded)
    failed: list[Decoded] = field(default_factory=list)
    """The earlier draws, which were cut off or empty."""
    is_heard: bool = False
    is_done: bool = False
    waiter: asyncio.Event | None = None
    error: Exception | None = None

    def next_draw(self) -> Request:
        return reseeded(self.request, len(self.failed)) if self.failed else self.request

    def has_piece(self) -> bool:
        return (pieces := self.pieces) is not None and pieces.is_due(self.decoded.tokens)

    def is_ready(self) -> bool:
        return self.is_done or self.has_piece()

    def add(self, token: int, first_stop: int, is_last: bool) -> None:
        """Take an id. Draw again by `Narrator`'s rule, unless a piece of this draw is on its way to the client."""
        self.decoded.add(token, first_stop)
        self.is_heard = self.is_heard or self.has_piece()
        if is_last and not (self.is_heard or is_whole(self.decoded)):
            self.failed.append(self.decoded)
            is_last = len(self.failed) == DRAWS
            self.decoded = self.failed[0] if is_last else Decoded()
        self.is_done = is_last


class Batcher:
    """Decodes the readings that the event loop's tasks add. The networks run on one thread, in turns."""

    def __init__(self, synthesizer: Synthesizer, size: int) -> None:
        self.synthesizer, self.size = synthesizer, size
        device = synthesizer.device  # a thread has its own current device
        self._thread = ThreadPoolExecutor(1, "model", torch.get_device_module(device).set_device, (device,))
        self._readings: dict[Reading, bool] = {}
        """In the order of arrival, with whether each has a row."""
        self._has_changed = False
        self._task: asyncio.Task[None] | None = None

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on the networks' thread."""
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def add(self, reading: Reading) -> None:
        self._readings[reading], self._has_changed = False, True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._decode())

    def remove(self, reading: Reading) -> None:
        self._has_changed |= self._readings.pop(reading, False)

    async def wait(self, reading: Reading) -> None:
        """Wait until the reading has ended, or has the tokens of its next piece."""
        if not reading.is_ready():
            reading.waiter = asyncio.Event()
            await reading.waiter.wait()
        if reading.error:
            raise reading.error

    async def _decode(self) -> None:
        batch = RollingBatch(self.synthesizer.decoder, self.synthesizer.sampling)
        while self._readings:
            going, self._has_changed = self._admit(), False
            try:
                await self.run(self._take_turn, batch, going)
            except Exception as error:  # such as a full device: these requests fail, and the server goes on
                batch = RollingBatch(self.synthesizer.decoder, self.synthesizer.sampling)
                for reading in going:
                    reading.error, reading.is_done = error, True
            for reading in going:
                if reading.is_done:
                    self.remove(reading)
                if reading.waiter and reading.is_ready():
                    reading.waiter.set()
                    reading.waiter = None
            await asyncio.sleep(0)  # so that those who woke render before the next turn
        batch.release()

    def _admit(self) -> list[Reading]:
        """Give out the free rows. Segments that nobody waits for yet leave half of the batch to new requests."""
        rows = sum(self._readings.values())
        for reading in sorted(self._readings, key=lambda reading: not reading.waiter):
            if not self._readings[reading] and rows < (self.size if reading.waiter else max(1, self.size // 2)):
                self._readings[reading], rows = True, rows + 1
        return [reading for reading, has_row in self._readings.items() if has_row]

    def _take_turn(self, batch: RollingBatch, going: list[Reading]) -> None:
        """Decode until the event loop has something to do. A visit to it after each token would cost more."""
        first_stop = self.synthesizer.lm.config.speech_token_size
        for _ in range(0, _TURN, self.synthesizer.decoder.burst):
            for (reading, _), token, is_last in batch.step({(one, len(one.failed)): one.next_draw() for one in going}):
                reading.add(token, first_stop, is_last)
            if self._has_changed or any(one.is_done or (one.waiter and one.has_piece()) for one in going):
                return
