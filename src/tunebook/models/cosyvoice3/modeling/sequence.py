"""The one builder of the LM's sequences, for training and for synthesis."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tunebook.data.packing import IGNORE
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT

DEFAULT_INSTRUCT = "You are a helpful assistant."
CONTROL_ROWS = 200
"""Rows that follow the speech tokens in the speech vocabulary. The first four have a meaning."""


def prompt_and_text(text: str, instruct: str | None = None, default: str = DEFAULT_INSTRUCT) -> tuple[str, str]:
    """Return the instruction and the text to tokenize. The first ends in the only end-of-prompt marker.

    The marker may be written after the instruction, be left out, or stand in `text` behind an instruction.
    """
    head, marker, tail = text.partition(END_OF_PROMPT)
    if marker:
        if instruct and head.strip() and head.strip() != instruct.replace(END_OF_PROMPT, "").strip():
            raise UserError("there is one instruction beside the text and another inside it")
        instruct, text = head.strip() or instruct, tail
    instruct = (instruct or default).strip().removesuffix(END_OF_PROMPT)
    if END_OF_PROMPT in instruct + text:
        raise UserError(f"{END_OF_PROMPT} may stand only once, at the end of the instruction")
    return instruct + END_OF_PROMPT, text


@dataclass(frozen=True)
class Layout:
    """Arranges ids into `input_ids`, `is_speech` (which table each id indexes) and unshifted `labels`."""

    speech_token_size: int
    mix_ratio: tuple[int, int] = (5, 15)
    """Text and speech tokens in each block of the interleaved layout."""

    @property
    def start(self) -> int:
        return self.speech_token_size

    @property
    def end(self) -> int:
        return self.speech_token_size + 1

    @property
    def task(self) -> int:
        return self.speech_token_size + 2

    @property
    def fill(self) -> int:
        return self.speech_token_size + 3

    def fills_blocks(self, text_tokens: int, speech_tokens: int) -> bool:
        """Tell whether the speech is long enough for the interleaved layout."""
        return speech_tokens * self.mix_ratio[0] > text_tokens * self.mix_ratio[1]

    def build(
        self, instruct: ArrayLike, text: ArrayLike, speech: ArrayLike, interleave: bool = False
    ) -> dict[str, np.ndarray]:
        """Build the whole layout, or the interleaved one if asked for and the speech can fill its blocks.

        Either has two positions more than the three parts. The whole layout's inputs are also the prefix for
        decoding, with `speech` as the voice prompt.
        """
        instruct, text, speech = (np.asarray(part, dtype=np.int64) for part in (instruct, text, speech))
        text_block, speech_block = self.mix_ratio
        blocks = len(text) // text_block if interleave and self.fills_blocks(len(text), len(speech)) else 0

        length = len(instruct) + len(text) + len(speech) + 2
        ids, labels = np.empty(length, np.int64), np.full(length, IGNORE, np.int64)
        is_speech = np.zeros(length, bool)
        first = 1 + len(instruct)
        tail = first + blocks * (text_block + speech_block)
        ids[0], is_speech[0], ids[1:first] = self.start, True, instruct

        if blocks:
            block_ids, block_is_speech, block_labels = (
                a[first:tail].reshape(blocks, -1) for a in (ids, is_speech, labels)
            )
            block_ids[:, :text_block] = text[: blocks * text_block].reshape(blocks, -1)
            block_ids[:, text_block:] = speech[: blocks * speech_block].reshape(blocks, -1)
            block_is_speech[:, text_block:] = True
            block_labels[:, text_block - 1 : -1] = block_ids[:, text_block:]
            block_labels[:, -1] = self.fill

        text, speech = text[blocks * text_block :], speech[blocks * speech_block :]
        task = tail + len(text)
        ids[tail:task], ids[task], ids[task + 1 :] = text, self.task, speech
        is_speech[task:] = True
        labels[task:-1], labels[-1] = speech, self.end
        return {"input_ids": ids, "is_speech": is_speech, "labels": labels}
