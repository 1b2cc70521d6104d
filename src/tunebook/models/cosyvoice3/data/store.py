"""The prepared set: one source's tokens, speaker vectors, texts and references to its audio.

It holds every row, usable or not. Filters and the split are applied when it is opened.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.audio.clip import AudioRef
from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER, SPEECH_TOKENIZER, TEXT_TOKENIZER
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import added_tokens
from tunebook.utils import files
from tunebook.utils import manifest as manifests

FORMAT = 1
MANIFEST = "prepared.json"
CLIPS = "clips.arrow"
VECTORS = "speaker_vectors.arrow"
RECORDINGS = "recordings"
SOURCES = "sources"
"""The folder with a set for each source, if there are several."""
MELS = "mels-1"
"""The optional mel cache. Raise its number when the same audio would give another mel."""
PAIRS = "pairs-1.arrow"
"""Only in a set for preference training. The number is the version of its columns."""
_ADVICE = "Copy or prepare it again."

LONGEST_SECONDS = 30
"""The published speech tokenizer takes no more."""
SHORTEST_SECONDS = 0.1
"""Less gives the two models too few frames."""
TOKENS_PER_SECOND = 25

IDS = pa.large_list(pa.int32())
VECTOR = pa.large_list(pa.float32())
REFERENCE = {
    "audio_path": pa.large_binary(),  # a file's name need not be UTF-8
    "audio_row": pa.int64(),
    "audio_column": pa.large_string(),
    "audio_start": pa.float64(),
    "audio_end": pa.float64(),
}
OPTIONAL = {
    **dict.fromkeys(("background", "overall", "bandwidth", "loudness", "confidence"), pa.float32()),
    **dict.fromkeys(("heard", "review", "original_text", "spoken"), pa.large_string()),
}
"""The columns that a stored set may lack. They are then null."""
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "origin", "problem", "text", "instruct", "speaker", "split"), pa.large_string()),
        **REFERENCE,
        "seconds": pa.float64(),
        "sample_rate": pa.int32(),
        "clipping": pa.float32(),
        "silence": pa.float32(),
        "word_error_rate": pa.float32(),
        "unknown_tags": pa.large_list(pa.string()),
        "reused": pa.bool_(),
        **dict.fromkeys(("sound_hash", "text_hash", "token_hash"), pa.uint64()),
        "instruct_tokens": IDS,
        "text_tokens": IDS,
        "speech_tokens": pa.large_list(pa.uint16()),
        **OPTIONAL,
    }
)
PAIR_SCHEMA = pa.schema(
    {
        "chosen_tokens": SCHEMA.field("speech_tokens").type,  # null where the clip's own are chosen
        "rejected_tokens": SCHEMA.field("speech_tokens").type,  # null where there is no pair
        "unfinished": pa.bool_(),  # the rejected reading was stopped at the length limit
        "problem": pa.large_string(),  # why there is no pair, if that is known
    }
)


@dataclass(frozen=True)
class _Manifest:
    """The entries that a single set's prepared.json must have, and the types of those that are used unchecked."""

    layout: str
    model: dict[str, str]
    reading: dict[str, Any]
    settings: dict[str, Any]
    text_token_size: int
    files: dict[str, str]
    steps: tuple[dict[str, Any], ...] = ()
    original: str = ""
    language: str | None = None
    tags: tuple[str, ...] = ()


def cache_folder(config: SpeechDataConfig) -> Path:
    return (Path(config.cache_dir).expanduser() if config.cache_dir else files.cache_root()).absolute() / "cosyvoice3"


def text_tokenizer_digest(folder: ModelFolder) -> str:
    """Hash the text tokenizer, without the tags that users have added."""
    return folder.stored_tags.base_digest or files.digest(*(folder.root / name for name in TEXT_TOKENIZER))


def model_digests(folder: ModelFolder) -> dict[str, str]:
    """Hash what tokens and vectors depend on, apart from the data."""
    try:
        return {
            "text tokenizer": hash_key(text_tokenizer_digest(folder), added_tokens()),
            "speech tokenizer": hash_key(files.digest(folder.root / SPEECH_TOKENIZER), folder.speech_token_size),
            "speaker encoder": files.digest(folder.root / SPEAKER_ENCODER),
        }
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


def audio_ref(row: dict[str, Any]) -> AudioRef:
    path, *rest = (row[name] for name in REFERENCE)
    return AudioRef(path.decode("utf-8", "surrogateescape"), *rest)


def reference_columns(ref: AudioRef) -> dict[str, Any]:
    values = ref.path.encode("utf-8", "surrogateescape"), ref.row, ref.column, ref.start, ref.end
    return dict(zip(REFERENCE, values, strict=True))


def file_key(row: dict[str, Any]) -> str | None:
    """Give a key that changes when the row's audio file does, or None if there is no such file."""
    try:
        status = os.stat(row["audio_path"])  # noqa: PTH116 (a Path costs more than the call)
    except (OSError, ValueError):
        return None
    # The change time also shows a rewrite that kept the size and put the old date back.
    return hash_key([row[name] for name in REFERENCE], status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def ragged(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Give a list column's values and offsets. Of a memory-mapped set, nothing is copied."""
    lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return lists.values.to_numpy(), lists.offsets.to_numpy()


def numbers(clips: pa.Table, column: str) -> np.ndarray:
    """Give a column as an array, with NaN where nothing was measured."""
    return clips[column].to_numpy()


def lengths(clips: pa.Table, column: str) -> np.ndarray:
    return pc.list_value_length(clips[column]).fill_null(0).to_numpy()


def marked(clips: pa.Table, column: str, value: str) -> np.ndarray:
    return pc.equal(clips[column], value).fill_null(False).to_numpy()


def with_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    """Return `table` with these columns added or replaced."""
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def with_missing_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with nulls for the columns of `schema` that it lacks."""
    absent = [field for field in schema if field.name not in table.column_names]
    return with_columns(table, {field.name: pa.nulls(len(table), field.type) for field in absent})


def map_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as source:
        return pa.ipc.open_file(source).read_all()


@dataclass(frozen=True)
class PreparedSet:
    root: Path
    clips: pa.Table
    """A row of `SCHEMA` for each row of the source."""
    manifest: dict[str, Any]
    is_edited: bool = False
    """Whether `clips` differs from the stored file, as when its audio has moved."""
    new_pairs: pa.Table | None = None
    """Pairs that are not stored yet."""

    @property
    def extraction(self) -> int:
        """Give the version of its tokens and vectors. 1 averaged any channels, and pooled as its onnxruntime did."""
        return self.manifest.get("extraction", 1)

    @property
    def steps(self) -> list[dict[str, Any]]:
        """List what each of a user's own steps has changed and dropped."""
        return self.manifest.get("steps", [])

    @property
    def tags(self) -> list[str]:
        """List the users' tags that its texts were tokenized with."""
        return self.manifest.get("tags", [])

    @property
    def mel_folder(self) -> Path:
        """Locate the mels of `prepare --mels`. A copy that a user's steps have edited uses its original's."""
        root = Path(self.manifest.get("original", self.root))
        return (root.parent.parent if root.parent.name == SOURCES else root) / MELS

    def pairs(self) -> pa.Table | None:
        """Read a row of `PAIR_SCHEMA` for each row of `clips`, if the set has any pairs."""
        if self.new_pairs is not None or not holds_pairs(self.root, self.manifest):
            return self.new_pairs
        pairs = _checked_table(self.root, PAIRS, self.manifest)
        if pairs.schema != PAIR_SCHEMA or len(pairs) != len(self.clips):
            raise _damaged_error(self.root, f"{PAIRS} does not fit {CLIPS}")
        return pairs

    def speaker_vectors(self) -> pa.ChunkedArray:
        """Read a list of floats for each row. They lie in a file of their own, which LM training does not map."""
        return _checked_table(self.root, VECTORS, self.manifest)["speaker_vector"]


def holds_pairs(root: Path, manifest: dict[str, Any]) -> bool:
    """Tell whether a set has pairs. Refuse those of a later version, which must not pass for none."""
    if not isinstance(names := manifest.get("files"), dict):
        raise _damaged_error(root, f"{MANIFEST} lacks `files`")
    if PAIRS not in names and (later := [name for name in names if name.startswith("pairs-")]):
        raise UserError(f"{root} keeps its pairs in {later[0]}, but this tunebook reads {PAIRS}: upgrade tunebook")
    return PAIRS in names


def write_set(
    root: Path, clips: pa.Table, vectors: pa.ChunkedArray, manifest: dict[str, Any], pairs: pa.Table | None = None
) -> None:
    # One record batch, so that a column maps to one flat array.
    tables = {
        CLIPS: clips.select(SCHEMA.names).cast(SCHEMA).combine_chunks(),
        VECTORS: pa.table({"speaker_vector": vectors}),
    }
    if pairs is not None:
        tables[PAIRS] = (
            with_missing_columns(pairs, PAIR_SCHEMA).select(PAIR_SCHEMA.names).cast(PAIR_SCHEMA).combine_chunks()
        )
    for name, table in tables.items():
        with files.atomic(root / name) as temporary, pa.ipc.new_file(str(temporary), table.schema) as writer:
            writer.write_table(table)
    write_manifest(root, {**manifest, "files": {name: files.digest(root / name) for name in tables}})


def write_manifest(root: Path, manifest: dict[str, Any]) -> None:
    files.write_json(root / MANIFEST, {"kind": "tunebook-cosyvoice3", "format": FORMAT, **manifest})


def read_manifest(root: Path) -> dict[str, Any]:
    """Read the manifest of a set, of a folder of several sets, or of an unfinished one."""
    manifest = manifests.read_manifest(root / MANIFEST, dict[str, Any], advice=_ADVICE)
    if manifest.get("kind") != "tunebook-cosyvoice3":
        raise UserError(f"{root / MANIFEST} was not written by `tunebook cosyvoice3 prepare`")
    manifests.check_format(root, manifest.get("format"), FORMAT)
    return manifest


def prepared_root(path: str) -> Path | None:
    """Give the folder of the prepared set that a `--data.path` names, or None if it names a corpus."""
    root = Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)
    if root.name in (MANIFEST, CLIPS):
        root = root.parent
    return root if path and os.path.isfile(root / MANIFEST) else None  # noqa: PTH113 (never raises)


def member_sets(root: Path) -> list[Path]:
    """List the set in `root`, or those in its subfolders if it was prepared from several sources."""
    manifest = read_manifest(root)
    if manifest.get("unfinished"):
        raise UserError(
            f"{root} is not fully prepared: run the same `tunebook cosyvoice3 prepare` or `pairs` again to finish it"
        )
    names = manifest.get("sources", ["."])
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise _damaged_error(root, f"{MANIFEST} has no list of sources")
    return [root / name for name in names]


def read_clips(root: Path) -> tuple[dict[str, Any], pa.Table]:
    """Read a set's manifest and map its clips, having checked that they are whole."""
    manifest = read_manifest(root)
    manifests.read_manifest(root / MANIFEST, _Manifest, advice=_ADVICE)
    clips = with_missing_columns(_checked_table(root, CLIPS, manifest), pa.schema(OPTIONAL))
    if set(clips.schema) != set(SCHEMA):
        raise _damaged_error(root, f"{CLIPS} has other columns than those of format {FORMAT}")
    return manifest, clips


def open_set(root: Path, folder: ModelFolder, digests: dict[str, str]) -> PreparedSet:
    """Map the set, having checked that it is whole and fits the model."""
    manifest, clips = read_clips(root)
    if other := [name for name, digest in digests.items() if manifest["model"].get(name) != digest]:
        raise UserError(
            f"{root} was prepared with another {' and '.join(other)} than that of {folder.root}. "
            "Prepare the recordings again with this --model.path."
        )
    text_size = manifest["text_token_size"]
    for name, size in {"instruct": text_size, "text": text_size, "speech": folder.speech_token_size}.items():
        # A mapping of its own, so that the pages read here do not stay in this process's memory.
        ids, _ = ragged(map_table(root / CLIPS)[f"{name}_tokens"])
        if ids.size and not 0 <= ids.min() <= ids.max() < size:
            raise _damaged_error(root, f"it holds {name} tokens outside 0 to {size - 1}")
    return PreparedSet(root.absolute(), clips, manifest)


def _checked_table(root: Path, name: str, manifest: dict[str, Any]) -> pa.Table:
    try:
        if files.digest(root / name) != manifest["files"].get(name):
            raise _damaged_error(root, f"{name} is not the file that was written")
        map_table(root / name).validate(full=True)
        return map_table(root / name)
    except (OSError, pa.ArrowException) as error:
        raise _damaged_error(root, f"{name}: {first_line(error)}") from error


def _damaged_error(root: Path, cause: str) -> UserError:
    return UserError(f"the prepared set {root} is damaged ({cause}). {_ADVICE}")
