"""From a text, a voice and an instruction to the LM's input."""

from typing import Any

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.decoding import Request
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.inference.segmentation import segments
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.locate import stored_language
from tunebook.models.cosyvoice3.modeling.sequence import DEFAULT_INSTRUCT, Layout, prompt_and_text
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT, load_tokenizer
from tunebook.text.languages import parse_language
from tunebook.text.normalization import as_spoken

LONGEST_TEXT = 1_000_000
_LONGEST_PROMPT = 2000


class Prompter:
    """Builds what the LM is given for a text, a voice and perhaps an instruction."""

    def __init__(self, folder: ModelFolder, language: str | None = None) -> None:
        """`language` is that of all numbers. By default a text is taken to be in its voice's, or the model's."""
        self.tokenizer: Any = load_tokenizer(folder)
        self.marker: int = self.tokenizer.convert_tokens_to_ids(END_OF_PROMPT)
        self._layout = Layout(folder.speech_token_size)
        self._language = None if language is None else parse_language(language, "--language")
        self.expected_language = stored_language(folder.root)

    def segments(self, text: str, clean: bool = True, voice: Voice | None = None) -> list[str]:
        """Cut the text, without its instruction and with its numbers written out, into the parts that the LM gets."""
        if len(text) > LONGEST_TEXT:
            raise UserError(f"a text has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}: divide it")
        expected = (voice.language if voice else None) or self.expected_language
        words = as_spoken(prompt_and_text(text)[1], self._language, expected)
        return segments(words, lambda part: len(self._encode(part)), clean)

    def spoken_transcript(self, text: str) -> str:
        """Write out the numbers of a clip's transcript, which may be in another language than the texts."""
        instruction, words = prompt_and_text(text)
        return instruction + as_spoken(words, expected=self._language or self.expected_language)

    def requests(
        self, text: str, voice: Voice, instruct: str | None, seed: int, sampling: Sampling, clean: bool
    ) -> list[Request]:
        """Build the LM's input for each segment of the text."""
        if found := sampling.all_problems("sampling") + [f"--seed must be at least 0, not {seed}"] * (seed < 0):
            raise UserError(found[0])
        parts = self.segments(text, clean, voice)
        own, transcript = voice.parts(self.marker)
        own = own or self._encode(DEFAULT_INSTRUCT + END_OF_PROMPT)
        instruction = self._instruction(text, instruct, own)
        # The clip was not spoken under another instruction, and the LM would follow the clip.
        if instruction != own:
            transcript = ()
        speech = voice.tokens if transcript else ()
        if (length := len(instruction + transcript)) > _LONGEST_PROMPT:
            raise UserError(f"the instruction and the prompt's transcript have {length:,} tokens: shorten them")
        known_text = all(0 <= token < len(self.tokenizer) for token in voice.prompt)
        if not known_text or not all(0 <= token < self._layout.start for token in speech):
            raise UserError("the voice holds tokens that this model does not have: it was made for another")

        requests = []
        for number, segment in enumerate(parts):
            ids = self._encode(segment if transcript else segment.strip())
            row = self._layout.build(instruction, transcript + ids, speech)
            # As in CosyVoice, an instruction inside the text raises the limit. It must not raise the minimum too.
            counted = len(ids) + len(instruction) * (END_OF_PROMPT in text)
            least, most = sampling.length_limits(len(ids), counted)
            requests.append(Request(row["input_ids"], row["is_speech"], least, most, seed=(seed, number, *ids)))
        return requests

    def _instruction(self, text: str, instruct: str | None, own: tuple[int, ...]) -> tuple[int, ...]:
        """Tokenize the instruction. It follows `own`, unless it ends in the marker or opens like the default."""
        instruct = (instruct or "").strip()
        whole, _ = prompt_and_text(text, instruct, default="")
        if whole == END_OF_PROMPT:
            return own
        if END_OF_PROMPT in instruct or text.partition(END_OF_PROMPT)[0].strip() not in ("", text.strip()):
            return self._encode(whole)
        opening = self.tokenizer.decode(own[:-1], clean_up_tokenization_spaces=False)
        return self._encode(whole if whole.startswith((DEFAULT_INSTRUCT, opening)) else f"{opening} {whole}")

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
