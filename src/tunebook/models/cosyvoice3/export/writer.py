"""Assembling an export. It takes its name only after it has been loaded again and checked."""

import contextlib
import fnmatch
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunebook.data.seen import read_seen, write_seen
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3 import constants as files
from tunebook.models.cosyvoice3.constants import VOICES
from tunebook.models.cosyvoice3.export import model_card
from tunebook.models.cosyvoice3.export.settings import settings_text
from tunebook.models.cosyvoice3.export.sources import ExportSource, common_base
from tunebook.models.cosyvoice3.export.vllm import VLLM, write_vllm
from tunebook.models.cosyvoice3.export.voices import RUN_VOICES, named
from tunebook.models.cosyvoice3.export.weights import (
    FILES,
    OUTPUTS,
    Expected,
    check_network,
    save_weights,
    write_network,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.adapters import note_base
from tunebook.models.cosyvoice3.inference.voices import Voice, read_voices, write_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model, load_trained
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import to_published
from tunebook.training.export import MARK, check_target, describe, new_export, save_adapter
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import digest, write_text

# By name, so that other LM weights and whatever else lies in the base stay behind.
_COPIED = (
    *(f"{files.BACKBONE}/*", f"{VLLM}/*", "*.onnx", "*.plan"),
    *(files.FLOW_WEIGHTS, files.VOCODER_WEIGHTS, *files.HUB_CONFIGS),
)
_MADE_FROM = {"llm": (f"{VLLM}/*",), "flow": ("flow.*.onnx", "*.plan")}
"""What CosyVoice would go on using, silently, in place of a network's new weights."""


def write_export(
    parts: Sequence[ExportSource], output: Path, adapter: Path, voice_name: str | None = None, vllm: bool = False
) -> None:
    source = common_base(parts)
    base, lm = source.base, parts[0]
    vllm = vllm or any(part.config.export.vllm for part in parts)
    adapters = {
        part.module: adapter if part is lm else Path(f"{output}-flow-adapter") for part in parts if part.has_adapter
    }
    jobs = sorted({checkpoint.job for part in parts for checkpoint in part.checkpoints})
    for target in output, *adapters.values():
        for part in parts:
            check_target(target, {"base model": part.base.root, "checkpoint": part.checkpoints[0].path}, jobs)
    voices = _new_voices(parts, base, voice_name)
    names = list(dict.fromkeys([*voices, *read_voices(base.root / VOICES)]))
    judged = [(part, model_card.judgement_of(part)) for part in parts]
    history = [*model_card.earlier_history(base.root), *(model_card.history_entry(*pair) for pair in judged)]
    description = describe(lm.checkpoints[-1], source.base_name) | {"jobs": jobs, "history": history}
    if len(lm.checkpoints) > 1:
        description["eval_loss"] = None

    def add_voices(folder: Path) -> None:
        if names:
            write_voices(folder / VOICES, voices, keep=base.root / VOICES)

    def write(part: ExportSource, folder: Path) -> Expected:
        model = load_trained(part.checkpoints[0], part.config, part.base)
        if part.has_adapter:
            own = describe(part.checkpoints[0], part.base_name)
            own |= {"module": part.module, "base_fingerprint": model.fingerprint, "base_key": note_base(part.base_name)}
            beside = pending.enter_context(new_export(adapters[part.module], own))
            save_adapter(model, beside, part.base_name)
            add_voices(beside)
            _record_seen(beside, [part.run], [part.base.root])
        return write_network(part, model, folder)

    # The adapters wait for the check too, so that they never belong to another step than the export.
    with contextlib.ExitStack() as pending, new_export(output, description) as temporary:
        temporary.mkdir()
        expected = [write(part, temporary) for part in parts]
        copies, stale = copy_rest(base, temporary, [part.module for part in parts], vllm)
        write_text(temporary / files.SETTINGS, settings_text(base, *(part.config for part in reversed(parts))))
        add_voices(temporary)
        _record_seen(temporary, [part.run for part in parts], [part.base.root for part in parts])
        remarks = check_export(temporary, output, expected, copies, stale, names, vllm)
        description["card"] = {"weights": model_card.weights_of(parts), "voices": names, "remarks": remarks}
        missing = model_card.missing_files(temporary)
        card = model_card.card_text(output.name, judged, history, names, remarks, missing)
        write_text(temporary / model_card.CARD, card)

    beside = "".join(f", and {'its' if len(parts) == 1 else 'an'} adapter to {path}" for path in adapters.values())
    log_info(f"Exported {' and '.join(map(_named, parts))} to {output}{beside}")
    for line in [*remarks, *([f"Voices: {first_few(names)}"] if names else [])]:
        log_info(f"  {line}")
    if history[0]["base_model"] == files.DEMO:
        log_info("The demo model is tiny and starts from random weights, so it makes noise rather than speech.")
    elif missing:
        warn(f"CosyVoice also needs {', '.join(missing)}: add them to {base.root}, and export again")


def _record_seen(folder: Path, runs: Sequence[Path], bases: Sequence[Path]) -> None:
    """Give an export the records of its runs and of their bases, if none is missing."""
    parts = [read_seen(root) for root in {*runs, *(base for base in bases if (base / MARK).is_file())}]
    if len(known := [part for part in parts if part is not None]) == len(parts):
        write_seen(folder, known)


def _named(part: ExportSource) -> str:
    names = ", ".join(checkpoint.path.name for checkpoint in part.checkpoints)
    if len(part.checkpoints) > 1:
        names = f"the mean of {names}"
    return f"{names} of the flow" if part.module == "flow" else names


def _new_voices(parts: Sequence[ExportSource], base: ModelFolder, voice_name: str | None) -> dict[str, Voice]:
    """A voice carries the prompt that the LM was trained with, so a flow run never displaces one."""
    voices: dict[str, Voice] = {}
    for part in parts:
        if not (part.run / RUN_VOICES).exists():
            warn(f"{part.run} has no {RUN_VOICES}, so its voices are not exported. Its training command writes one.")
        own = read_voices(part.run / RUN_VOICES)
        given = voice_name if part is parts[0] or len(own) == 1 else None  # the flow may have heard many more speakers
        name = given or part.config.export.voice_name
        own = named(own, name, "--voice-name" if given else "--export.voice-name")
        if part.module == "flow":
            known = {key: v for key, v in (read_voices(base.root / VOICES) | voices).items() if v.trained}
            for key, voice in list(own.items()):
                same = next((v for v in known.values() if np.array_equal(v.speaker, voice.speaker)), None)
                if key in known or (same and not name):
                    del own[key]
                elif same:
                    own[key] = same
        voices |= own
    return voices


def copy_rest(
    base: ModelFolder, folder: Path, modules: Sequence[str], vllm: bool
) -> tuple[dict[Path, Path], list[str]]:
    """Returns the source of each copy, and the names of what was left out as stale."""
    sources = {file for pattern in _COPIED for file in base.root.glob(pattern) if file.is_file()}
    outdated = [pattern for module in modules for pattern in _MADE_FROM[module]]
    if "llm" not in modules and base.weights == base.root / files.LM_WEIGHTS:
        sources.add(base.weights)
    elif "llm" not in modules:  # it may be a training checkpoint, with entries that CosyVoice refuses
        save_weights(to_published(load_model(base).state_dict()), folder / files.LM_WEIGHTS)
        outdated += _MADE_FROM["llm"]
    if "flow" not in modules and base.flow_checkpoint:
        save_weights(dict(load_flow(base).state_dict()), folder / files.FLOW_WEIGHTS)
        outdated += _MADE_FROM["flow"]
    copies, stale = {}, set()
    for source in sorted(sources):
        name = source.relative_to(base.root)
        if (folder / name).exists() or (vllm and name.parts[0] == VLLM):
            continue
        if any(fnmatch.fnmatch(str(name), pattern) for pattern in outdated):
            stale.add(f"{name.parts[0]}/" if len(name.parts) > 1 else name.name)
            continue
        (folder / name).parent.mkdir(exist_ok=True)
        copies[Path(shutil.copyfile(source, folder / name))] = source
    return copies, sorted(stale)


def check_export(
    root: Path,
    output: Path,
    networks: Sequence[Expected],
    copies: dict[Path, Path],
    stale: Sequence[str],
    voices: Sequence[str],
    vllm: bool,
) -> list[str]:
    """Load the folder at `root`, which is to become `output`. Return the remarks for its card."""
    try:
        remarks = _check(root, networks, copies, voices, vllm)
    except UserError as error:
        cause = str(error).replace(f"{root}/", "")
        raise UserError(f"the export failed its check, so {output} is left as it was: {cause}") from error
    return remarks + [f"Left out, as made from the weights before training: {', '.join(stale)}."] * bool(stale)


def _check(
    root: Path, networks: Sequence[Expected], copies: dict[Path, Path], voices: Sequence[str], vllm: bool
) -> list[str]:
    """Returns what was shown, as sentences."""
    folder, remarks = open_folder(str(root)), []
    for copy, source in copies.items():
        if digest(copy) != digest(source):
            raise UserError(f"{copy} differs from {source}")
    if read_voices(root / VOICES).keys() != set(voices):
        raise UserError(f"{VOICES} does not read back as it was written")
    for expected in networks:
        difference = check_network(folder, expected)
        closeness = f"to {difference:.0e}" if difference else "exactly"
        remarks.append(f"Reloaded, {FILES[expected.module]} gives the trained {OUTPUTS[expected.module]} {closeness}.")
    if vllm:
        write_vllm(folder)
        remarks.append(f"In stock transformers, {VLLM}/ gives the logits of {files.LM_WEIGHTS} rounded to bfloat16.")
    return remarks
