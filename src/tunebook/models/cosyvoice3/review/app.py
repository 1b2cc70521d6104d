"""The routes of the review page. A request names a clip by its key, never a file."""

import collections
import dataclasses
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Header, Query, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from tunebook.audio import decode
from tunebook.audio.corpora.annotation import MAX_CHARACTERS
from tunebook.audio.encode import encode
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.review.doubt import differences
from tunebook.models.cosyvoice3.review.session import BusyError, Item, Session
from tunebook.web.app import Refusal, create_app, error_response

PAGE_CLIPS = 20
MAX_BODY = 1 << 20
PLAYED_SECONDS = 60
_LISTED_SPEAKERS = 200
_Cell = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class Changes(BaseModel, extra="forbid"):
    text: _Cell | None = None
    speaker: _Cell | None = None
    review: Literal["", "checked", "keep", "drop"] | None = None


class Edit(BaseModel, extra="forbid"):
    key: str
    changes: Changes
    was: dict[str, str]
    """The same cells, as the page last saw them."""


class Choice(BaseModel, extra="forbid"):
    key: str


def make_app(session: Session) -> FastAPI:
    app, lock = create_app(Path(__file__).with_name("page"), max_body=MAX_BODY), threading.Lock()
    app.add_exception_handler(BusyError, lambda _, error: error_response(Refusal(423, str(error))))
    views: dict[str, Callable[[Item], Any]] = {
        "open": lambda item: not item.state.review,
        "dropped": session.reason,
        "reviewed": lambda item: item.state.review,
        "all": lambda _: True,
    }

    def describe(item: Item) -> dict[str, Any]:
        facts, reason = item.facts, session.reason(item)
        return {
            **item.state._asdict(),
            "key": item.key,
            "name": facts.name,
            "has_audio": facts.audio is not None,
            "can_be_voice": session.can_be_voice(item),
            "reason": reason,
            "advice": facts.advice if reason == facts.reason else reason and advice(reason, SpeechDataConfig()),
            "notes": facts.doubt.notes,
            "differences": [] if facts.heard is None else differences(item.state.text, facts.heard),
        }

    def find(key: str) -> Item:
        if key not in session.items:
            raise Refusal(404, "the folder has no such clip: its row may have been deleted")
        return session.items[key]

    @app.get("/clips")
    def list_clips(
        view: Literal["open", "dropped", "reviewed", "all"] = "open",
        search: Annotated[str, Query(max_length=200)] = "",
        start: Annotated[int, Query(ge=0)] = 0,
    ) -> JSONResponse:
        """`start` counts among all clips, so that reviewing one page does not shift the next."""
        with lock:
            session.refresh()
            items, wanted = list(session.items.values()), search.casefold()
            places = [place for place, item in enumerate(items) if views[view](item)]
            if wanted:
                places = [p for p in places if wanted in f"{items[p].key} {' '.join(items[p].state[:2])}".casefold()]
            before = [place for place in places if place < start]
            after = places[len(before) :]
            speakers = collections.Counter(item.state.speaker for item in items).most_common(_LISTED_SPEAKERS)
            page = {
                "clips": [describe(items[place]) for place in after[:PAGE_CLIPS]],
                "before": len(before),
                "total": len(places),
                "previous": before[-PAGE_CLIPS:][0] if before else None,
                "next": after[PAGE_CLIPS] if len(after) > PAGE_CLIPS else None,
                "speakers": [name for name, _ in speakers if name],
                "voice": session.voice,
                "voice_label": session.voice_label(),
                "tables": [str(sheet.path).encode(errors="replace").decode() for sheet in session.sheets],
            }
        return JSONResponse(page)

    @app.post("/edit")
    def edit(edit: Edit) -> JSONResponse:
        """Answer with the clip as it is now. With 409, it was changed elsewhere, and nothing was saved."""
        with lock:
            session.refresh()
            is_saved = session.edit(item := find(edit.key), edit.changes.model_dump(exclude_none=True), edit.was)
            return JSONResponse(describe(item), 200 if is_saved else 409)

    @app.post("/voice")
    def choose_voice(choice: Choice) -> JSONResponse:
        with lock:
            session.refresh()
            session.choose_voice(item := find(choice.key))
            return JSONResponse(describe(item))

    @app.get("/undone")
    def count_undone() -> dict[str, int]:
        with lock:
            session.refresh()
            return {"count": len(session.undone())}

    @app.post("/redo")
    def redo() -> dict[str, int]:
        with lock:
            session.refresh()
            session.redo()
        return count_undone()

    @app.get("/audio")
    def audio(key: str, span: Annotated[str, Header(alias="range")] = "") -> Response:
        """Answer with WAV, as a clip may be a part of a file, a cell of a table or in a format that browsers lack."""
        facts = find(key).facts
        if (ref := facts.audio) is None:
            raise Refusal(404, "this clip has no audio")
        try:
            if decode.probe(ref)[0] > PLAYED_SECONDS:
                ref = dataclasses.replace(ref, end=(ref.start or 0) + PLAYED_SECONDS)
            sound = decode.load(ref)
        except decode.AudioError as error:
            raise Refusal(404, str(error)) from None
        return _ranged(encode(sound.mono(), sound.rate, "wav", tags={}), span)

    return app


def _ranged(wav: bytes, span: str) -> Response:
    """Answer a request for a range, without which a player cannot seek."""
    headers, asked = {"Accept-Ranges": "bytes"}, re.fullmatch(r"bytes=(\d{1,12})-(\d{0,12})", span)
    if not asked or (start := int(asked[1])) >= (end := min(int(asked[2] or len(wav)) + 1, len(wav))):
        return Response(wav, 200, headers, "audio/wav")
    return Response(
        wav[start:end], 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(wav)}"}, "audio/wav"
    )
