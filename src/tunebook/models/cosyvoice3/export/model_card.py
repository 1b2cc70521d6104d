"""An export's README.md, and the history of runs that it tells."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.config.yaml_io import dump_document, read_document
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import LM_WEIGHTS, SYNTHESIS_FILES
from tunebook.models.cosyvoice3.export.sources import ExportSource
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import HUB_NAME
from tunebook.report import Judgement, Verdict, read_judgement
from tunebook.text.languages import base_language
from tunebook.training.checkpoints import CONFIG, WEIGHT, Checkpoint, file_name
from tunebook.training.export import read_mark, revise_export
from tunebook.utils.console import log_info, warn
from tunebook.utils.manifest import read_manifest
from tunebook.utils.sharing import shareable, without_paths

CARD = "README.md"
_METHODS = "dpo", "grpo"
_NETWORKS = {"llm": "language model", "flow": "flow"}
_NOT_SCORED = Verdict("not measured", "these weights have not been scored")


@dataclass(frozen=True)
class Label:
    """What a card says of the model that its runs do not."""

    hub_name: str | None = None
    license: str | None = None
    languages: Sequence[str] = ()
    reference: bool = False
    """Whether it was judged with `synthesize --reference`."""


def judgement_of(source: ExportSource) -> Judgement:
    """Read the run's judgement, if it is about exactly these weights."""
    try:
        if (found := read_judgement(source.run)) and [found.step] == source.steps:
            return found
    except UserError as error:
        warn(f"{error}; the model card has no scores")
    return Judgement(_NOT_SCORED)


def joint_judgement(run: Path) -> Judgement:
    """Read the judgement of `voice`. It is about all networks in the stored voice, and so names no step."""
    with contextlib.suppress(UserError):  # judgement_of warns of it
        if (found := read_judgement(run)) and found.step is None:
            return found
    return Judgement(_NOT_SCORED)


def history_entry(source: ExportSource, judgement: Judgement, is_kept: bool = True) -> dict[str, Any]:
    return {
        "module": source.module,
        "base_model": source.base_name,
        "steps": source.steps if is_kept else [],
        "lora": source.config.lora.enabled,
        "verdict": judgement.verdict.sentence,
    } | {method: True for method in _METHODS if getattr(source.config, method).enabled}


def earlier_history(base: Path) -> list[dict[str, Any]]:
    """List the runs that made a base, if it is itself an export."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        mark = read_mark(base)
        first = {"module": "llm", "base_model": mark["base_model"], "steps": [mark["step"]], "lora": None}
        entries = mark.get("history") or [first | {"verdict": ""}]
        list(map(_history_row, entries))  # raises if one is damaged
        return entries
    return []


def weight_digests(sources: Sequence[ExportSource]) -> list[str]:
    return [checkpoint.files[file_name(WEIGHT)] for source in sources for checkpoint in source.checkpoints]


def update_card(export: Path, sources: Sequence[ExportSource], joint: Judgement | None = None) -> None:
    """Put the newest scores into the card of a run's export, if that holds exactly these weights."""
    if not export.is_dir():
        return
    judged, updated = [(source, judgement_of(source)) for source in sources], False
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        mark = read_mark(export)
        if (card := mark["card"])["weights"] == weight_digests(sources):
            for entry, (_, own) in zip(mark["history"][-len(sources) :], judged, strict=True):
                entry["verdict"] = (joint or own).verdict.sentence
            label, voices = Label(**card.get("label", {})), card["voices"]
            text = card_text(export, export.name, label, judged, mark["history"], voices, card["remarks"], joint)
            updated = revise_export(export, CARD, text, mark)
    if updated:
        log_info(f"The model card, {export / CARD}, has these scores now")
    else:
        command = shlex.join(["tunebook", "cosyvoice3", "export", "--checkpoint", str(sources[0].run)])
        log_info(f"{export / CARD} was edited or is about other weights, so it stays. `{command}` exports these anew.")


def missing_files(export: Path) -> list[str]:
    return [name for name in SYNTHESIS_FILES if not (export / name).is_file()]


def speaking_command(model: str, voices: Sequence[str], reference: bool = False) -> str:
    command = ["tunebook", "cosyvoice3", "synthesize", "--model.path", model]
    if voices:
        command += [f"--voice={voices[0]}"] if voices[0].startswith("-") else ["--voice", voices[0]]
        command += ["--reference"] * reference
    else:
        command += ["--prompt-audio", "reference.wav", "--prompt-text", "What the reference says."]
    return shlex.join([*command, "--text", "Hello there.", "--output", "hello.wav"])


def card_text(
    folder: Path,
    name: str,
    label: Label,
    judged: Sequence[tuple[ExportSource, Judgement]],
    history: Sequence[Mapping[str, Any]],
    voices: Sequence[str],
    remarks: Sequence[str],
    joint: Judgement | None = None,
) -> str:
    """Compose the card of a folder that will have this name. Nothing is `judged` for CosyVoice's own checkpoints.
    A `joint` judgement is about the whole model."""
    history = shareable(history)
    origin = history[0]["base_model"]
    front = ["pipeline_tag: text-to-speech", "tags: [cosyvoice3, tunebook]"]
    if hub := HUB_NAME.fullmatch(origin):
        front.append(f"base_model: {hub[1]}")
    stated = {"language": list(dict.fromkeys(map(base_language, label.languages))), "license": label.license}
    front += [f"{key}: {json.dumps(value)}" for key, value in stated.items() if value]  # bare, Norwegian is False
    verdict = judged[0][1].verdict if judged else _NOT_SCORED
    if joint:
        verdict = joint.verdict
    elif len(judged) > 1:
        verdict = Verdict("not measured", "the two networks were trained apart, and have not been scored together")
    layout = "The folder has the layout that CosyVoice loads."
    if ModelFolder(folder, folder / LM_WEIGHTS).stored_tags.grown:
        layout = "CosyVoice cannot load the folder, as its new tags took more rows than the text table had spare."
    elif missing := missing_files(folder):
        layout = f"CosyVoice cannot load the folder, as it lacks {', '.join(missing)}."
    facts = ", ".join(voices) or "none", ", ".join(label.languages), label.license
    blocks = [
        "\n".join(["---", *front, "---"]),
        f"# {_escape(voices[0] if len(voices) == 1 else label.hub_name or name)}",
        f"CosyVoice3, fine-tuned with {'tunebook' if judged else 'CosyVoice'} from {_escape(origin)}.",
        _table([["Voices", "Language", "Licence"], [fact or "not stated" for fact in facts]]),
        "## Use",
        _code_block("bash", speaking_command(label.hub_name or f"./{name}", voices, label.reference)),
        layout,
        "## Scores",
        f"**{_escape(verdict.sentence)}**",
        *(_score_blocks(joint) if joint else ()),
        *(block for source, own in judged for block in _score_blocks(own, source.module * (len(judged) > 1))),
        "## Terms",
        "This model can imitate real people. Use it and share it only with the consent of the speakers, and within "
        "the licences of the base model and the recordings. "
        "`spk2info.pt` holds a clip of each voice, as a spectrogram.",
        "## Training",
        _table([["Network", "From", "Step", "Verdict"], *map(_history_row, history)]),
        "\n".join(f"- {_escape(remark)}" for remark in remarks),
    ]
    for source, _ in judged:
        blocks += _run_blocks(source)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _history_row(entry: Mapping[str, Any]) -> list[str]:
    steps = ", ".join(map(str, entry["steps"])) or "not kept"
    network = _NETWORKS[entry["module"]] + ", LoRA" * bool(entry["lora"])
    network += "".join(f", {method.upper()}" for method in _METHODS if entry.get(method))
    return [network, entry["base_model"], f"mean of {steps}" if len(entry["steps"]) > 1 else steps, entry["verdict"]]


def _run_blocks(source: ExportSource) -> Iterator[str]:
    yield f"## The {_NETWORKS[source.module]} run"
    scores = source.checkpoints[-1].progress.scores
    losses = (
        f"{scores[step]:.4f} {f'at step {step}' if step else 'for the base'}"
        for step in [0, *source.steps]
        if scores.get(step) is not None
    )
    if listed := ", ".join(losses):
        yield f"{'Preference loss on held-out pairs' if source.config.dpo.enabled else 'Validation loss'}: {listed}."
    yield from _settings_blocks(source.checkpoints[-1])
    if names := _data_steps(source.run):
        yield f"The data was also edited by steps of the training script: {', '.join(map(_escape, names))}."


def _score_blocks(judgement: Judgement, module: str = "") -> Iterator[str]:
    whose = f"The {_NETWORKS[module]} alone. " if module else ""
    for table in judgement.tables:
        yield from (f"### {whose}{_escape(table.title)}", _table(table.as_text()), _escape(table.note))
    yield from map(_escape, judgement.notes)


def _data_steps(run: Path) -> list[str]:
    """Name the run's own steps of the data pipeline, which its settings do not show."""
    with contextlib.suppress(UserError, LookupError, TypeError, AttributeError):  # a checkpoint is enough to export
        sources = read_manifest(run / "data_report.json", dict[str, Any])["sources"]
        return list(dict.fromkeys(step["name"] for source in sources for step in source.get("steps", ())))
    return []


def _settings_blocks(checkpoint: Checkpoint) -> Iterator[str]:
    """Give the checkpoint's own settings, as the run may have gone on with others. Those that apply after training
    are left out: the export and its scores may have been made again with other values."""
    settings = read_document(checkpoint.path / CONFIG)
    best_by = settings.get("evaluation", {}).get("best_by", "loss")
    settings = {name: value for name, value in settings.items() if name not in ("sampling", "export")}
    yield "### Settings"
    if checkpoint.changes:
        yield "These are the settings of the last steps. The run was resumed with changes:"
        yield "\n".join(f"- {_escape(str(change))}." for change in checkpoint.changes)
    yield _code_block("yaml", dump_document(shareable(settings | {"evaluation": {"best_by": best_by}})))


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(map(_escape, row))} |" for row in rows)
    return "\n".join([first, "|---" * len(rows[0]) + "|", *rest])


def _escape(text: str) -> str:
    """Make one line that Markdown shows unchanged. Angle brackets become entities, which every dialect honours."""
    escaped = re.sub(r"[\\`*_\[\]|~#$]|^[-+=]", r"\\\g<0>", " ".join(without_paths(str(text)).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _code_block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
