"""OpenAI's speech API, and the lists that its clients read."""

import asyncio
import base64
import contextlib
import io
import json
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Response
from pydantic import BaseModel, ConfigDict, Field, model_validator

from tunebook.audio.encode import MEDIA_TYPES, Encoder
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.inference.narration import Narrator
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.serving.batcher import Batcher
from tunebook.models.cosyvoice3.serving.job import Job
from tunebook.utils.console import warn
from tunebook.web.app import Refusal, create_app, error_response
from tunebook.web.streaming import LazyResponse

MODEL = "cosyvoice3"
MAX_TEXT, MAX_BODY = 4096, 128 << 10
"""OpenAI's limit, and room for such a text and instruction with every character escaped."""
_DEFAULT_NAMES = {"", "default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx"}
_DEFAULT_NAMES |= {"sage", "shimmer", "verse"}


class SpeechRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: Annotated[str, Field(max_length=MAX_TEXT)]
    model: str = MODEL
    """Any name, as there is one model and many clients cannot be told its name."""
    voice: Annotated[str, Field(max_length=256)] = ""
    instructions: Annotated[str, Field(max_length=MAX_TEXT)] = ""
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool | None = None
    """Not OpenAI's, but Kokoro-FastAPI's."""
    seed: Annotated[int, Field(ge=0, le=2**63)] | None = None

    @property
    def is_streamed(self) -> bool:
        """A FLAC file is not streamed unasked: libsndfile cannot read one whose header gives no length."""
        return (self.response_format != "flac" or self.stream_format == "sse") if self.stream is None else self.stream

    @model_validator(mode="before")
    @classmethod
    def _as_clients_send_it(cls, body: Any) -> Any:
        """Leave out nulls, and take the name from a voice given as {"id": NAME}."""
        if not isinstance(body, dict):
            return body
        if isinstance(voice := body.get("voice"), dict) and set(voice) == {"id"}:
            body = body | {"voice": voice["id"]}
        return {name: value for name, value in body.items() if value is not None}


def speech_app(
    narrator: Narrator, voices: Mapping[str, Voice], *, batch_size: int, max_requests: int, api_key: str | None = None
) -> FastAPI:
    """Make the app. A request may change the narrator's instruction and seed. The first of `voices` is the default."""
    app = create_app(Path(__file__).with_name("page"), max_body=MAX_BODY, api_key=api_key)
    batcher, rate = Batcher(narrator.synthesizer, batch_size), narrator.synthesizer.rate
    model, open_requests = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "tunebook"}, 0

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": open_requests}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return model | {"id": name}

    @app.get("/v1/audio/models")
    async def list_audio_models() -> dict[str, Any]:
        return {"models": [{"id": MODEL, "name": MODEL}]}

    @app.get("/v1/audio/voices")
    async def list_voices() -> dict[str, Any]:
        return {"voices": [{"id": name, "name": name} for name in voices]}

    @app.post("/v1/audio/speech")
    async def create_speech(asked: SpeechRequest) -> Response:
        if not asked.input.strip():
            raise Refusal(400, "input is empty", "input")
        own = replace(
            narrator,
            voice=_find_voice(voices, asked.voice),
            instruct=asked.instructions or narrator.instruct,
            seed=narrator.seed if asked.seed is None else asked.seed,
        )
        kind = "text/event-stream" if asked.stream_format == "sse" else MEDIA_TYPES[asked.response_format]
        return LazyResponse(answer(asked, own), kind)

    async def answer(asked: SpeechRequest, own: Narrator) -> AsyncGenerator[bytes]:
        nonlocal open_requests
        if open_requests >= max_requests:
            message = f"the server has {max_requests} requests open, which is its limit: try again soon"
            raise Refusal(429, message, code="rate_limit_exceeded")
        open_requests += 1
        try:
            job = await asyncio.to_thread(Job, own, asked.input, asked.speed)
            chunks = _audio(job, batcher, asked, rate)
            async with contextlib.aclosing(_events(chunks, job) if asked.stream_format == "sse" else chunks) as body:
                async for chunk in body:
                    yield chunk
        finally:
            open_requests -= 1

    return app


def _find_voice(voices: Mapping[str, Voice], name: str) -> Voice:
    if name in voices:
        return voices[name]
    if name in _DEFAULT_NAMES:
        return next(iter(voices.values()))
    raise Refusal(400, f"there is no voice {name}. /v1/audio/voices lists them: {first_few([*voices])}", "voice")


async def _audio(job: Job, batcher: Batcher, asked: SpeechRequest, rate: int) -> AsyncGenerator[bytes]:
    """Yield the encoded speech: as it comes, or as one file whose header has its length."""
    file = None if asked.is_streamed else io.BytesIO()
    encoder = Encoder(asked.response_format, rate, file=file)
    try:
        async with contextlib.aclosing(job.waves(batcher, asked.is_streamed)) as waves:
            async for wave in waves:
                if chunk := await asyncio.to_thread(encoder.write, wave):
                    yield chunk
    except UserError as error:  # the request was checked, so the fault is the model's
        warn(str(error))
        raise Refusal(500, str(error)) from error
    if chunk := encoder.close() + (file.getvalue() if file else b""):
        yield chunk


async def _events(chunks: AsyncGenerator[bytes], job: Job) -> AsyncGenerator[bytes]:
    def event(kind: str, **fields: Any) -> bytes:
        return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()

    has_begun = False
    try:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                has_begun = True
                yield event("speech.audio.delta", audio=base64.b64encode(chunk).decode())
    except Exception as error:
        if has_begun:  # too late for a status
            yield event("error", **json.loads(bytes(error_response(error).body)))
        raise
    yield event("speech.audio.done", usage=job.usage())
