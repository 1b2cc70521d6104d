"""The reasons for which clips are dropped. The filters work on whole columns, as they run at every start."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.audio.corpora.recordings.speakers import SEVERAL
from tunebook.audio.corpora.reviews import CHECKED, DROP, KEEP
from tunebook.config.base import flag
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.quality import HARD, MILD, below_limits
from tunebook.models.cosyvoice3.data.store import (
    LONGEST_SECONDS,
    SHORTEST_SECONDS,
    TOKENS_PER_SECOND,
    lengths,
    marked,
    numbers,
)

FILTER_FIELDS = {
    "low_sample_rate": "min_sample_rate",
    "too_short": "min_seconds",
    "too_long": "max_seconds",
    "text_too_short": "min_text_tokens",
    "text_too_long": "max_text_tokens",
    "too_little_text": "min_tokens_per_second",
    "too_much_text": "max_tokens_per_second",
    "clipped": "max_clipping",
    "mostly_silent": "max_silence",
    "unknown_tag": "drop_unknown_tags",
    "wrong_transcript": "max_word_error_rate",
}
"""Each reason that a setting decides, and that setting."""
STEP_REASON = "step:"
"""With a step's name after it, the reason of the clips that a user's own step dropped."""
REVIEW_REASON = "dropped_in_review"
OTHER_SPEAKER, SEVERAL_SPEAKERS = "other_speaker", "several_speakers"

_ADVICE = {
    "too_long_to_tokenize": f"the speech tokenizer takes {LONGEST_SECONDS} s at most: slice these recordings, "
    "which tunebook does if --data.path is a folder of them with no transcripts",
    "too_short_to_tokenize": f"they last under {SHORTEST_SECONDS} s",
    REVIEW_REASON: "their `review` in metadata.csv is drop",
    OTHER_SPEAKER: "another person speaks; --data.speaker chooses who is kept",
    SEVERAL_SPEAKERS: "the voice changes or is unclear; if that is wrong, type their speaker in metadata.csv",
    "duplicate": "the same audio as an earlier row",
    "empty_text": "write the transcripts",
    "invalid_text": "a text holds more than one instruction, or broken characters such as a spreadsheet's ??? or "
    "#NAME?: type it again, and save as CSV UTF-8",
    "no_speech_tokens": "the stored token list is empty; --data.no-reuse-tokens extracts it",
    "invalid_speech_tokens": "the stored tokens are not this model's; --data.no-reuse-tokens extracts new ones",
    "recording_changed": "the recording that they were cut from, or its subtitles, are gone or have changed",
    "no_speech": "no speech was heard in them; if a clip has some, type its text in metadata.csv",
    "other_split": "--data.split reads it",
    "no_transcript": "no row or file gives their text",
    "missing_audio": "check the paths, or give --data.audio-dir",
    "ambiguous_audio": "several files fit the name: write its folder and suffix too",
    "corrupt_audio": "the file is damaged, cut short or not audio: copy or export it again",
    "empty_audio": "the file or the segment holds no sound",
    "malformed_row": "its cells do not fit the columns: keep each row on one line, put quotes around a text with "
    "commas, and check any times",
    "lost_letters": "a program saved ? for letters that its code page lacks: save the original as CSV UTF-8",
    "oversized_text": "a cell has over 20,000 characters, more than any clip says: look for a missing line break",
    "phonetic_labels": "the side-car lists sounds, not words: give transcripts",
    "annotated_subtitle": "the cue has two voices, or words that may not be spoken: leave only one speaker's words",
    "overlapping_subtitle": "the cue overlaps another, so its audio has other words: correct the subtitles",
    "unaligned_subtitle": "the speech has no pause at the cue's edges, or none within --data.slice-seconds",
    "mismatched_subtitle": "the subtitles are shifted, or Whisper hears other words: correct them",
    "other_language": "Whisper hears another language than in the rest of the recording: type the text in metadata.csv",
    "other_microphone": "the same reading is used from another microphone",
    "conflicting_rows": "one id has several texts or recordings: keep one line for each id",
    "unreadable_transcript": "save it as UTF-8 text under 1 MB, or give --data.encoding",
    "very_noisy": "music or noise is about as loud as the speech; see --data.min-background",
    "very_quiet": "hardly audible; see --data.min-loudness",
    "noisy": "the flow would learn their music or noise; see --flow.min-background",
    "narrow_band": "the flow would learn their muffled sound; see --flow.min-bandwidth",
    "quiet": "the flow would learn their low level; see --flow.min-loudness",
    "no_pair": "no rejected reading is stored for them",
    "invalid_pair": "a reading is empty or holds tokens that are not this model's, or the two are the same",
    "no_good_candidate": "every reading had too many errors; see --candidates and --max-error-rate of `pairs`",
    "no_clear_difference": "no reading was clearly worse; see --candidates and --min-similarity-gap of `pairs`",
}
_NOT_ASKED_FOR = {"other_split", "no_transcript", "recording_changed", "no_speech", "other_microphone"}
_NOT_ASKED_FOR |= {"other_language", *(reason for reason in _ADVICE if reason.endswith("_subtitle"))}
_NOT_ASKED_FOR |= {REVIEW_REASON, OTHER_SPEAKER, SEVERAL_SPEAKERS}
_SOUND_BUT_UNUSED = {*FILTER_FIELDS, *MILD, *HARD, "too_long_to_tokenize", "too_short_to_tokenize", "no_good_candidate"}


def mark_untokenizable(batch: pa.Table) -> pa.Table:
    """Drop the clips whose length the speech tokenizer cannot take, and mark those that bring their own tokens."""
    stored = pc.list_value_length(batch["speech_tokens"]).to_numpy()  # NaN where there are none
    seconds = np.where(batch["audio_path"].is_null().to_numpy(), stored / TOKENS_PER_SECOND, numbers(batch, "seconds"))
    limits = {
        "too_long_to_tokenize": (seconds > LONGEST_SECONDS) & ~(stored > 0),
        "no_speech_tokens": stored == 0,
        "too_short_to_tokenize": seconds < SHORTEST_SECONDS,
    }
    reasons = (pc.if_else(rows, pa.scalar(reason, pa.large_string()), None) for reason, rows in limits.items())
    problems = pc.coalesce(batch["problem"], *reasons)
    return pa.table({"problem": problems, "seconds": pa.array(seconds, from_pandas=True), "reused": stored > 0})


def drop_reasons(clips: pa.Table, config: SpeechDataConfig) -> dict[str, np.ndarray]:
    """List the dropped rows under the first reason that applies. A value not yet measured drops nothing."""
    seconds, tokens = numbers(clips, "seconds"), lengths(clips, "text_tokens")
    worst_errors = np.inf if config.max_word_error_rate is None else config.max_word_error_rate
    tests = {reason: marked(clips, "problem", reason) for reason in pc.unique(clips["problem"].drop_null()).to_pylist()}
    if config.min_seconds >= SHORTEST_SECONDS:  # then the filter has them
        tests.pop("too_short_to_tokenize", None)
    filters = {
        SEVERAL_SPEAKERS: marked(clips, "speaker", SEVERAL),
        "low_sample_rate": numbers(clips, "sample_rate") < config.min_sample_rate,
        "too_short": seconds < config.min_seconds,
        "too_long": seconds > config.max_seconds,
        "text_too_short": tokens < config.min_text_tokens,
        "text_too_long": tokens > config.max_text_tokens,
        "too_little_text": tokens < config.min_tokens_per_second * seconds,
        "too_much_text": tokens > config.max_tokens_per_second * seconds,
        "clipped": numbers(clips, "clipping") > config.max_clipping,
        "mostly_silent": numbers(clips, "silence") > config.max_silence,
        "unknown_tag": (lengths(clips, "unknown_tags") > 0) & config.drop_unknown_tags,
        "wrong_transcript": numbers(clips, "word_error_rate") > worst_errors,
        **(below_limits(clips, MILD, config) if config.check_quality else {}),
    }
    # A person who has listened overrules the filters.
    restored = marked(clips, "review", KEEP) & clips["problem"].is_null().to_numpy()
    filters = {reason: failed & ~restored for reason, failed in filters.items()}
    filters["wrong_transcript"] &= ~marked(clips, "review", CHECKED)
    tests[REVIEW_REASON] = marked(clips, "review", DROP)
    kept = np.ones(len(clips), bool)
    dropped: dict[str, np.ndarray] = {}
    for reason, failed in itertools.chain(tests.items(), filters.items()):
        dropped[reason] = np.union1d(dropped.get(reason, np.empty(0, int)), np.flatnonzero(kept & failed))
        kept &= ~failed

    # Last, so that a sound copy is not lost to an earlier one with a bad transcript.
    sounds = clips["sound_hash"].fill_null(0).to_numpy()
    rows = np.flatnonzero(kept & (sounds != 0))
    copies = np.delete(rows, np.unique(sounds[rows], return_index=True)[1])
    dropped["duplicate"] = np.union1d(dropped.get("duplicate", copies[:0]), copies[~restored[copies]])
    return {reason: rows for reason, rows in dropped.items() if len(rows)}


def require_usable(source: str, clips: pa.Table, dropped: dict[str, np.ndarray], config: SpeechDataConfig) -> None:
    """Stop if nothing is left, or most rows are broken. Filters may take most: the user chose them."""
    harmless = _SOUND_BUT_UNUSED | _NOT_ASKED_FOR | {reason for reason in dropped if reason.startswith(STEP_REASON)}
    broken = sum(len(rows) for reason, rows in dropped.items() if reason not in harmless)
    asked_for = len(clips) - sum(len(dropped.get(reason, ())) for reason in _NOT_ASKED_FOR)
    if not len(clips):
        raise UserError(f"--data.path {source} holds no clips")
    if sum(map(len, dropped.values())) == len(clips):
        lines = [f"no usable clip is left of the {len(clips):,} in --data.path {source}:"]
    elif broken * 2 > asked_for:
        lines = [f"most clips in --data.path {source} are bad ({broken:,} of {asked_for:,}):"]
    else:
        return
    for reason, rows in sorted(dropped.items(), key=lambda item: -len(item[1])):
        names = first_few(clips["id"].take(rows[:4]).to_pylist())
        lines.append(f"  {len(rows):,} {reason} ({advice(reason, config)}): {names}; see {clips['origin'][rows[0]]}")
    raise UserError("\n".join(lines))


def advice(reason: str, config: SpeechDataConfig) -> str:
    """Name the setting behind a reason, or say how to mend its clips."""
    if field := FILTER_FIELDS.get(reason):
        value = getattr(config, field)
        return flag("data", field) + ("" if value is True else f" is {value:g}")
    if reason.startswith(STEP_REASON):
        return "a step that train.py gives to load_data"
    return _ADVICE.get(reason, "mend or remove these rows")
