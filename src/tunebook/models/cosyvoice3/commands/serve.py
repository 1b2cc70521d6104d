"""`tunebook cosyvoice3 serve`: answer OpenAI's speech API, and serve a page that speaks."""

import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from tunebook.config.parse import parse_flags
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.commands.speaking import SpeakingSettings, choose_voice, load
from tunebook.utils.console import log_info

if TYPE_CHECKING:
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
    from tunebook.models.cosyvoice3.inference.voices import Voice

_KEY = "TUNEBOOK_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServeSettings(SpeakingSettings):
    """Serve a model's voices through OpenAI's speech API, with a page to try them.
    A request can choose its own voice, instruction and seed in place of the flags'."""

    voice: str | None = None
    """The stored voice of requests that name none, or one of OpenAI's. By default it is the first trained voice."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 takes any free one."""
    host: str = "127.0.0.1"
    """The address to listen on. One that other machines can reach, such as 0.0.0.0, needs an API key in the variable
    TUNEBOOK_API_KEY."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """The number of sentences that the LM decodes at once, for all requests together."""
    max_requests: Annotated[int, Field(ge=1, le=1024)] = 64
    """The most requests that are being spoken or are waiting. One more is refused at once, with status 429."""


def main(argv: list[str]) -> None:
    settings = parse_flags(ServeSettings(), argv, prog="tunebook cosyvoice3 serve")
    if (key := os.environ.get(_KEY)) is not None and not re.fullmatch("[!-~]+", key):
        raise UserError(f"{_KEY} is empty, or has spaces or characters beyond ASCII, which clients cannot send")
    from tunebook.web.server import listen, make_server, url_of

    with listen(settings.port, settings.host, has_key=bool(key)) as listener:
        synthesizer = load(settings)
        from tunebook.models.cosyvoice3.inference.narration import Narrator
        from tunebook.models.cosyvoice3.serving.api import speech_app

        voices = _voices(settings, synthesizer)
        name, voice = next(iter(voices.items()))
        narrator = Narrator(synthesizer, voice, settings.instruct, settings.seed, settings.clean, settings.pause)
        next(narrator.stream("Ready in 1 second."))  # loads all that a request needs, or says what is wrong with it
        limits = {"batch_size": settings.batch_size, "max_requests": settings.max_requests}
        app, url = speech_app(narrator, voices, api_key=key, **limits), url_of(listener)
        log_info(f"Serving {len(voices)} voice(s); a request that names none gets: {name}")
        log_info(f"Listen at {url}, or give a client the base URL {url}/v1. Ctrl-C stops.")
        make_server(app).run([listener])


def _voices(settings: ServeSettings, synthesizer: "Synthesizer") -> dict[str, "Voice"]:
    """Name the voices to serve, the default first. --reference holds for each that has a clip."""
    stored = synthesizer.voices
    if settings.voice is None and settings.prompt_audio is None and stored:
        settings = replace(settings, voice=max(stored, key=lambda name: stored[name].trained))
    voices = {settings.voice or "default": choose_voice(settings, synthesizer)}
    for name in sorted(stored.keys() - voices.keys()):
        voices[name] = synthesizer.voice(name, settings.reference and bool(stored[name].tokens))
    return voices
