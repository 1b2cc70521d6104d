"""Pointing a prepared set at its audio again, after the audio has moved."""

import dataclasses
import os
from pathlib import Path

import pyarrow as pa

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import store

_SECONDS_APART = 0.5  # a header's length can be an estimate


def relocated(found: store.PreparedSet, audio_dir: str) -> store.PreparedSet:
    """The set with its references moved as one tree into `audio_dir`. Each clip must be there, at its old length."""
    from tunebook.audio import decode

    rows = found.clips.select([*store.REFERENCE, "problem", "seconds"]).to_pylist()
    usable = [row for row in rows if row["audio_path"] and not row["problem"]]
    if not usable:
        raise UserError(f"--data.audio-dir has no effect, as {found.root} refers to no audio")
    new = Path(audio_dir).expanduser().absolute()
    paths = [Path(os.fsdecode(row["audio_path"])) for row in usable]
    common = Path(os.path.commonpath({path.parent for path in paths}))
    old = next((top for top in (common, *common.parents) if (new / paths[0].relative_to(top)).is_file()), None)
    if old is None:
        raise UserError(f"--data.audio-dir {audio_dir} does not hold {paths[0].relative_to(common)} of {found.root}")
    for row in rows:
        if row["audio_path"] and (path := Path(os.fsdecode(row["audio_path"]))).is_relative_to(old):
            row["audio_path"] = bytes(new / path.relative_to(old))
    for row in usable:
        ref = store.audio_ref(row)
        try:
            seconds, _ = decode.probe(ref)
        except decode.AudioError as error:
            raise UserError(f"--data.audio-dir {audio_dir} lacks a clip of {found.root}: {error}") from error
        if abs(seconds - row["seconds"]) > _SECONDS_APART:
            raise UserError(f"{ref.path} is not the audio that {found.root} was prepared from: its length differs")
    column = pa.array([row["audio_path"] for row in rows], store.REFERENCE["audio_path"])
    return dataclasses.replace(found, clips=store.with_columns(found.clips, {"audio_path": column}), relocated=True)
