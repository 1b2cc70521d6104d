"""Writing an export's folder. It takes its name only after it has been loaded again and verified."""

import contextlib
import dataclasses
import fnmatch
import functools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tunebook.config.yaml_io import MAX_BYTES
from tunebook.data.cache import hash_key
from tunebook.data.seen import INCOMPLETE, read_seen, write_seen
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import (
    BACKBONE,
    DEMO,
    HUB_CONFIGS,
    LM_WEIGHTS,
    SETTINGS,
    SMALL,
    VOCODER_WEIGHTS,
    VOICES,
)
from tunebook.models.cosyvoice3.data.held_out import seen_by_model
from tunebook.models.cosyvoice3.export import model_card
from tunebook.models.cosyvoice3.export.choice import Choice, describe_networks
from tunebook.models.cosyvoice3.export.sources import ExportSource, common_base, open_export_sources
from tunebook.models.cosyvoice3.export.tags import write_tags
from tunebook.models.cosyvoice3.export.voices import collect_voices
from tunebook.models.cosyvoice3.export.weights import (
    FILES,
    OUTPUTS,
    VLLM,
    ExpectedNetwork,
    average_networks,
    check_close,
    load_network,
    merge_adapter,
    probe,
    save_weights,
    verify_network,
    write_network,
    write_vllm,
)
from tunebook.models.cosyvoice3.folder import ModelFolder, module_of, weights_file
from tunebook.models.cosyvoice3.inference.adapters import FLOW_ADAPTER, note_base
from tunebook.models.cosyvoice3.inference.voices import Voice, read_voices, write_voices
from tunebook.models.cosyvoice3.locate import open_folder, stored_language
from tunebook.models.cosyvoice3.modeling.loading import load_trained
from tunebook.text.languages import AS_TYPED
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.export import check_target, describe, new_export, save_adapter
from tunebook.training.lora import add_lora
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import digest, write_text
from tunebook.utils.hub import absolute_model_name
from tunebook.utils.text_io import read_text

_COPIED = f"{BACKBONE}/*", f"{VLLM}/*", "*.onnx", "*.plan", *FILES.values(), VOCODER_WEIGHTS, SETTINGS, VOICES
"""Listed by name, so that other LM weights, and whatever else lies in the base, stay behind."""
DERIVED = {"llm": (f"{VLLM}/*",), "flow": ("flow.*.onnx", "*.plan")}
"""Files made from a network's weights. CosyVoice would silently go on using them in place of the new weights."""
_UNTRAINED = {"step": 0, "eval_loss": None}
_NO_LABEL = model_card.Label()


def export_checkpoint(
    path: Path, output: Path, adapter: Path, model_path: str = "", config: CosyVoice3Config | None = None
) -> None:
    """Write the model to `output` and, for a LoRA run, merge the adapter and write it to `adapter` too.
    The base model and the settings are the checkpoint's, unless `model_path` or `config` gives others.

    DPO and GRPO can only repair, so if the run's verdict is "worse", the export keeps the base's weights."""
    [source] = open_export_sources([Checkpoint.open(path)], model_path, config)
    is_worse = source.config.learns_from_readings and model_card.judgement_of(source).verdict.outcome == "worse"
    if is_worse:
        warn(f"the export keeps the base's weights. For the run's own, give `export` --checkpoint {path}")
    write_export([source], output, adapter, keep=not is_worse)


def write_export(
    sources: Sequence[ExportSource],
    output: Path,
    adapter: Path,
    voice_name: str | None = None,
    vllm: bool = False,
    choice: Choice | None = None,
    label: model_card.Label = _NO_LABEL,
    keep: bool = True,
) -> None:
    """Write one model folder from the trained networks and their base, and each LoRA adapter beside it.

    With the `choice` of `voice`, the networks that it did not keep stay the base's, and one adapter's folder gives the
    whole model. Without `keep`, all stay the base's."""
    main = common_base(sources)
    base, first = main.base, sources[0]
    kept = [source for source in sources if keep and (not choice or source.module in choice.kept)]
    adapters = {s.module: adapter if s is first else Path(f"{output}-flow-adapter") for s in sources if s.has_adapter}
    if choice:
        adapters = {first.module: adapter} if all(source.has_adapter for source in (first, *kept)) else {}
    jobs = sorted({checkpoint.job for source in sources for checkpoint in source.checkpoints})
    for target in output, *adapters.values():
        for source in sources:
            inputs = {"base model": source.base.root, "checkpoint": source.checkpoints[0].path}
            check_target(target, inputs, jobs if source is first else ())

    voices = collect_voices(sources, base, voice_name)
    names = list(dict.fromkeys([*voices, *read_voices(base.root / VOICES)]))
    judged = [(source, model_card.judgement_of(source)) for source in sources]
    joint = model_card.joint_judgement(first.run) if choice else None
    entries = (model_card.history_entry(source, joint or own, source in kept) for source, own in judged)
    history = [*model_card.earlier_history(base.root), *entries]
    description = describe(first.checkpoints[-1], main.base_name) | {"jobs": jobs, "history": history}
    description["language"] = first.language
    if len(first.checkpoints) > 1:
        description["eval_loss"] = None
    if first not in kept:
        description |= _UNTRAINED

    # The adapters wait for the check too, so that they never belong to another step than the export.
    with contextlib.ExitStack() as pending, new_export(output, description) as folder:
        folder.mkdir()
        networks = []
        beside: Path | None = None
        for source in sources:
            place = beside / FLOW_ADAPTER if choice and beside and source in kept else adapters.get(source.module)
            mark = _describe_adapter(source, source in kept) if place else {}
            beside = pending.enter_context(new_export(place, mark)) if place else None
            if beside:
                beside.mkdir()
                _write_voices_and_seen(beside, voices, base, [source])
            if source in kept:
                networks.append(_write_trained(source, folder, beside))
            elif beside:  # a new adapter changes nothing, and still carries the voice
                blank = add_lora(load_network(base, source.module), source.config.lora)
                save_adapter(blank, beside, source.base_name)
        if first.new_tags and first in kept:
            write_tags(first.base.with_tags(first.new_tags), folder)
        write_text(folder / SETTINGS, settings_text(base, *(source.config for source in reversed(sources))))
        _write_voices_and_seen(folder, voices, base, sources)
        vllm = vllm or any(source.config.export.vllm for source in sources)
        remarks = _complete_folder(folder, output, base, networks, names, vllm)
        languages, reference = label.languages or _languages(sources), bool(choice and choice.reference)
        label = dataclasses.replace(label, languages=languages, reference=reference)
        weights = model_card.weight_digests(sources)
        description["card"] = {"weights": weights, "voices": names, "remarks": remarks, "label": vars(label)}
        card = model_card.card_text(folder, output.name, label, judged, history, names, remarks, joint)
        write_text(folder / model_card.CARD, card)

    also = "".join(
        f", and {'its' if len(sources) == 1 or choice else 'an'} adapter to {path}" for path in adapters.values()
    )
    content = " and ".join(map(_describe_checkpoints, kept)) or describe_networks(())
    log_info(f"Exported {content} to {output}{also}")
    for line in [*remarks, *([f"Voices: {first_few(names)}"] if names else [])]:
        log_info(f"  {line}")
    if history[0]["base_model"] == DEMO:
        log_info("The demo model is tiny and starts from random weights, so it makes noise rather than speech.")
        log_info("To hear a model speak and learn a voice, give --preset small.")
    elif history[0]["base_model"] != SMALL:  # which has no vocoder to add
        _warn_of_missing(output, base)


def export_cosyvoice_checkpoints(
    checkpoints: Sequence[Path], base_name: str, output: Path, vllm: bool = False, label: model_card.Label = _NO_LABEL
) -> None:
    """Export checkpoints of CosyVoice's own trainer with the base that they started from. Those of one network are
    averaged."""
    groups: dict[str, list[Path]] = {}
    for path in checkpoints:
        if checkpoints.count(path) > 1:
            raise UserError(f"--checkpoint names {path} twice")
        groups.setdefault(module_of(weights_file(path) or path), []).append(path)
    base = open_folder("+".join([base_name, *(str(group[0]) for group in groups.values())]))
    base_name, jobs = absolute_model_name(base_name), sorted({hash_key(str(path.parent)) for path in checkpoints})
    for path in checkpoints:
        check_target(output, {"base model": base.root, "checkpoint": path}, jobs)
    entry = {"base_model": base_name, "lora": False, "verdict": "Trained with CosyVoice, and not scored."}
    history = model_card.earlier_history(base.root)
    history += [entry | {"module": module, "steps": [path.stem for path in group]} for module, group in groups.items()]
    description = {"base_model": base_name, "step": None, "eval_loss": None, "jobs": jobs, "history": history}
    description["language"] = stored_language(base.root)
    voices = list(read_voices(base.root / VOICES))

    with new_export(output, description) as folder:
        folder.mkdir()
        networks = [_write_mean(module, group, base, folder) for module, group in groups.items()]
        remarks = _complete_folder(folder, output, base, networks, voices, vllm)
        card = model_card.card_text(folder, output.name, label, [], history, voices, remarks)
        write_text(folder / model_card.CARD, card)

    names = (
        f"{'the mean of ' * (len(group) > 1)}{', '.join(path.name for path in group)} as {FILES[module]}"
        for module, group in groups.items()
    )
    log_info("\n  ".join([f"Exported {' and '.join(names)} to {output}", *remarks]))
    _warn_of_missing(output, base)


def settings_text(base: ModelFolder, *configs: CosyVoice3Config) -> str:
    """Give the text of the base's cosyvoice3.yaml, changed only in the values that the runs set. A later run wins."""
    path = base.root / SETTINGS
    text = read_text(path, MAX_BYTES)
    changes: list[tuple[tuple[str, ...], Any]] = []
    for config in configs:
        changes += [(("llm", "sampling", key), value) for key, value in dataclasses.asdict(config.sampling).items()]
        changes.append((("llm", "mix_ratio"), config.model.mix_ratio and list(config.model.mix_ratio)))
    for keys, value in changes:
        if value is None:
            continue
        node: Any = yaml.compose(text, yaml.SafeLoader)
        for key in keys:
            children = node.value if isinstance(node, yaml.MappingNode) else []
            if (node := next((child for name, child in children if name.value == key), None)) is None:
                raise UserError(f"{path} has no {'.'.join(keys)} to set")
        old = text[node.start_mark.index : node.end_mark.index]
        text = text[: node.start_mark.index] + str(value) + old[len(old.rstrip()) :] + text[node.end_mark.index :]
    return text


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
    """Add the voices to the base's. Join the records of seen clips of the runs and their bases, if each run has one."""
    if voices or read_voices(base.root / VOICES):
        write_voices(folder / VOICES, voices, keep=base.root / VOICES)
    parts = [record for source in sources if (record := read_seen(source.run)) is not None]
    if len(parts) == len(sources):
        for source in sources:
            hashes, complete = seen_by_model(source.base, [])
            parts += hashes if complete else [*hashes, INCOMPLETE]
        write_seen(folder, parts)


def _languages(sources: Sequence[ExportSource]) -> list[str]:
    return list(dict.fromkeys(name for source in sources if (name := source.language) and name != AS_TYPED))


def _describe_adapter(source: ExportSource, is_kept: bool) -> dict[str, Any]:
    [checkpoint] = source.checkpoints
    base = {"base_fingerprint": checkpoint.identity.get("model weights"), "base_key": note_base(source.base_name)}
    description = describe(checkpoint, source.base_name) | {"module": source.module, **base}
    description["language"] = source.language
    return description | {"tags": list(source.new_tags)} if is_kept else description | _UNTRAINED


def _describe_checkpoints(source: ExportSource) -> str:
    names = ", ".join(checkpoint.path.name for checkpoint in source.checkpoints)
    if len(source.checkpoints) > 1:
        names = f"the mean of {names}"
    return f"{names} of the flow" if source.module == "flow" else names


def _warn_of_missing(output: Path, base: ModelFolder) -> None:
    if missing := model_card.missing_files(output):
        warn(f"CosyVoice also needs {', '.join(missing)}: add them to {base.root}, and export again")


def _complete_folder(
    folder: Path, output: Path, base: ModelFolder, networks: list[ExpectedNetwork], voices: list[str], vllm: bool
) -> list[str]:
    """Add the base's other files and perhaps vllm/ to the folder that is to become `output`, and verify all of it.
    Returns the sentences that its model card says about this."""
    copies, stale = _copy_base_files(base, folder, [network.module for network in networks], vllm)
    try:
        for name, source in copies.items():
            if digest(folder / name) != digest(source):
                raise UserError(f"{name} differs from {source}")
        written = open_folder(str(folder))
        if read_voices(folder / VOICES).keys() != set(voices):
            raise UserError(f"{VOICES} does not read back as it was written")
        remarks = [verify_network(written, expected) for expected in networks]
        if vllm:
            write_vllm(written)
            remarks.append(f"In stock transformers, {VLLM}/ gives the logits of {LM_WEIGHTS} rounded to bfloat16.")
    except UserError as error:
        cause = str(error).replace(f"{folder}/", "")
        raise UserError(f"the export failed its check, so {output} is left as it was: {cause}") from error
    if written.tags:
        remarks.append(f"New tags: {', '.join(f'`{tag}`' for tag in written.tags)}.")
    if stale:
        remarks.append(f"Left out, as made from the weights before training: {', '.join(sorted(stale))}.")
    return remarks


def _copy_base_files(
    base: ModelFolder, folder: Path, written: list[str], vllm: bool
) -> tuple[dict[Path, Path], set[str]]:
    """Copy the files that the folder lacks. Returns the source of each copy, and the names that were left out because
    they were made from the old weights of a network that was `written`."""
    sources = {file for pattern in (*_COPIED, *HUB_CONFIGS) for file in base.root.glob(pattern) if file.is_file()}
    # Weights from another file may be a training checkpoint, with entries that CosyVoice refuses.
    is_replaced = {"llm": base.weights != base.root / LM_WEIGHTS, "flow": bool(base.flow_checkpoint)}
    for module in FILES:
        if is_replaced[module] and module not in written:
            save_weights(load_network(base, module).state_dict(), module, folder)
            written.append(module)
    outdated = [pattern for module in written for pattern in DERIVED[module]]
    copies, stale = {}, set()
    for source in sorted(sources):
        name = source.relative_to(base.root)
        if (folder / name).exists() or (vllm and name.parts[0] == VLLM):
            continue
        if any(fnmatch.fnmatch(str(name), pattern) for pattern in outdated):
            stale.add(f"{name.parts[0]}/" if len(name.parts) > 1 else name.name)
            continue
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, folder / name)
        copies[name] = source
    return copies, stale


def _write_mean(module: str, checkpoints: Sequence[Path], base: ModelFolder, folder: Path) -> ExpectedNetwork:
    model = average_networks(lambda path: load_network(base.with_checkpoint(path), module), checkpoints)
    return write_network(model, module, folder)
