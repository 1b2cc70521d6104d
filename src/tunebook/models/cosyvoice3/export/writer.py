"""Writing the export of tunebook's checkpoints. It takes its name only after it has been loaded again and verified."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunebook.data.seen import read_seen, write_seen
from tunebook.errors import first_few
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import DEMO, SETTINGS, VOICES
from tunebook.models.cosyvoice3.export import model_card
from tunebook.models.cosyvoice3.export.assembly import ExportContents, copy_base_files, finish_export, settings_text
from tunebook.models.cosyvoice3.export.sources import ExportSource, common_base, open_export_sources
from tunebook.models.cosyvoice3.export.voices import collect_voices
from tunebook.models.cosyvoice3.export.weights import (
    OUTPUTS,
    ExpectedNetwork,
    average_networks,
    check_close,
    merge_adapter,
    probe,
    write_network,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.adapters import note_base
from tunebook.models.cosyvoice3.inference.voices import Voice, read_voices, write_voices
from tunebook.models.cosyvoice3.modeling.loading import load_trained
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.export import MARK, check_target, describe, new_export, save_adapter
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import write_text


def export_checkpoint(
    path: Path, output: Path, adapter: Path, model_path: str = "", config: CosyVoice3Config | None = None
) -> None:
    """Write the model to `output` and, for a LoRA run, merge the adapter and write it to `adapter` too.
    The base model and the settings are the checkpoint's, unless `model_path` or `config` gives others."""
    write_export(open_export_sources([Checkpoint.open(path)], model_path, config), output, adapter)


def write_export(
    sources: Sequence[ExportSource], output: Path, adapter: Path, voice_name: str | None = None, vllm: bool = False
) -> None:
    """Write one model folder from the trained networks and their base, and each LoRA adapter beside it."""
    main = common_base(sources)
    base, first = main.base, sources[0]
    adapters = {s.module: adapter if s is first else Path(f"{output}-flow-adapter") for s in sources if s.has_adapter}
    jobs = sorted({checkpoint.job for source in sources for checkpoint in source.checkpoints})
    for target in output, *adapters.values():
        for source in sources:
            check_target(target, {"base model": source.base.root, "checkpoint": source.checkpoints[0].path}, jobs)

    voices = collect_voices(sources, base, voice_name)
    names = list(dict.fromkeys([*voices, *read_voices(base.root / VOICES)]))
    judged = [(source, model_card.judgement_of(source)) for source in sources]
    history = [*model_card.earlier_history(base.root), *(model_card.history_entry(*pair) for pair in judged)]
    description = describe(first.checkpoints[-1], main.base_name) | {"jobs": jobs, "history": history}
    if len(first.checkpoints) > 1:
        description["eval_loss"] = None

    # The adapters wait for the check too, so that they never belong to another step than the export.
    with contextlib.ExitStack() as pending, new_export(output, description) as folder:
        folder.mkdir()
        networks = []
        for source in sources:
            beside = None
            if source.has_adapter:
                beside = pending.enter_context(new_export(adapters[source.module], _describe_adapter(source)))
                beside.mkdir()
                _write_voices_and_seen(beside, voices, base, [source])
            networks.append(_write_trained(source, folder, beside))
        contents = ExportContents(networks, names, vllm or any(source.config.export.vllm for source in sources))
        copy_base_files(base, folder, contents)
        write_text(folder / SETTINGS, settings_text(base, *(source.config for source in reversed(sources))))
        _write_voices_and_seen(folder, voices, base, sources)
        remarks = finish_export(folder, output, contents)
        description["card"] = {"weights": model_card.weight_digests(sources), "voices": names, "remarks": remarks}
        missing = model_card.missing_files(folder)
        card = model_card.card_text(output.name, judged, history, names, remarks, missing)
        write_text(folder / model_card.CARD, card)

    also = "".join(f", and {'its' if len(sources) == 1 else 'an'} adapter to {path}" for path in adapters.values())
    log_info(f"Exported {' and '.join(map(_describe_checkpoints, sources))} to {output}{also}")
    for line in [*remarks, *([f"Voices: {first_few(names)}"] if names else [])]:
        log_info(f"  {line}")
    if history[0]["base_model"] == DEMO:
        log_info("The demo model is tiny and starts from random weights, so it makes noise rather than speech.")
    elif missing:
        warn(f"CosyVoice also needs {', '.join(missing)}: add them to {base.root}, and export again")


def _write_trained(source: ExportSource, folder: Path, adapter_folder: Path | None) -> ExpectedNetwork:
    """Write the network of one checkpoint, with its adapter; or the mean of several."""
    if len(source.checkpoints) > 1:
        model = average_networks(functools.partial(_load_merged, source), source.checkpoints)
    else:
        model = load_trained(source.checkpoints[0], source.config, source.base)
    if adapter_folder:
        save_adapter(model, adapter_folder, source.base_name)
    return write_network(model, source.module, folder)


def _load_merged(source: ExportSource, checkpoint: Checkpoint) -> Any:
    """Load a checkpoint for averaging. Its adapter is merged first, as the mean of B @ A is not mean(B) @ mean(A).
    No unmerged model is the mean, so each merge is verified here."""
    model = load_trained(checkpoint, source.config, source.base)
    unmerged = probe(model, source.module)
    model = merge_adapter(model)
    check_close(probe(model, source.module), unmerged, f"the merged {OUTPUTS[source.module]} of {checkpoint.path}")
    return model


def _write_voices_and_seen(
    folder: Path, voices: dict[str, Voice], base: ModelFolder, sources: Sequence[ExportSource]
) -> None:
    """Add the voices to the base's. Join the records of seen clips of the runs and their bases, if none is missing."""
    if voices or read_voices(base.root / VOICES):
        write_voices(folder / VOICES, voices, keep=base.root / VOICES)
    exported_bases = (source.base.root for source in sources if (source.base.root / MARK).is_file())
    records = [read_seen(root) for root in {*(source.run for source in sources), *exported_bases}]
    if len(known := [record for record in records if record is not None]) == len(records):
        write_seen(folder, known)


def _describe_adapter(source: ExportSource) -> dict[str, Any]:
    [checkpoint] = source.checkpoints
    base = {"base_fingerprint": checkpoint.identity.get("model weights"), "base_key": note_base(source.base_name)}
    return describe(checkpoint, source.base_name) | {"module": source.module, **base}


def _describe_checkpoints(source: ExportSource) -> str:
    names = ", ".join(checkpoint.path.name for checkpoint in source.checkpoints)
    if len(source.checkpoints) > 1:
        names = f"the mean of {names}"
    return f"{names} of the flow" if source.module == "flow" else names
