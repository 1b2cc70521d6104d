"""The recipe's quick look at its inputs, before anything is downloaded, prepared or loaded."""

from collections.abc import Sequence
from pathlib import Path

from tunebook.device.runtime import best_device
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import BACKBONE, BUILTIN, FLOW_WEIGHTS, SYNTHESIS_FILES
from tunebook.models.cosyvoice3.folder import ModelFolder, in_folder, weights_file
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.training.context import Run, Sketch
from tunebook.training.setup import check_base_is_safe
from tunebook.utils.console import warn
from tunebook.utils.hub import is_hub_name, split_model_name


def check_data_paths(names: Sequence[str]) -> None:
    for name in names:
        if name not in BUILTIN and not Path(name).expanduser().exists() and not is_hub_name(name):
            raise UserError(f"--data.path {name} does not exist")


def check_data(config: SpeechDataConfig) -> None:
    """Refuse a source that is absent, or is a folder or file with nothing to read."""
    check_data_paths(config.path)

    from tunebook.audio.corpora.reading import check_folder
    from tunebook.models.cosyvoice3.data.store import prepared_root

    for path in (Path(name).expanduser().absolute() for name in config.path if name not in BUILTIN):
        if path.is_dir() and not prepared_root(str(path)):
            check_folder(path, config)
        elif path.is_file() and not path.stat().st_size:
            raise UserError(f"{path} is empty")


def check_inputs(config: CosyVoice3Config) -> None:
    """Refuse the data, model files and settings that cannot work. The quickest checks come before any slow import."""
    if (load := config.checkpoint.load) and (weights_file(path := Path(load).expanduser()) or in_folder(path)):
        raise UserError(
            f"--checkpoint.load continues tunebook's runs. To start from CosyVoice's weights, give in its place "
            f"--model.path {config.model.path}+{next(iter(in_folder(path)), load)}"
        )
    check_data(config.data)
    folder = open_folder(config.model.path, "inspect")
    for source in folder.root, folder.weights, folder.flow_weights:
        check_base_is_safe(source, config.training.output_dir)

    from tunebook.device.converters import choose_converters, choose_kernels
    from tunebook.models.cosyvoice3.data.pair_dataset import check_sets
    from tunebook.models.cosyvoice3.export.writer import settings_text
    from tunebook.models.cosyvoice3.modeling.loading import empty_model
    from tunebook.models.cosyvoice3.modeling.parallelize import check_degrees
    from tunebook.models.cosyvoice3.modeling.state_dict_adapter import from_published, read_published
    from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
    from tunebook.training.chunked_forward import choose_pass_tokens
    from tunebook.training.lora import check_targets

    if config.dpo.enabled:
        check_sets(config.data.path)
    if config.grpo.enabled:
        _check_grpo(config, folder)
    model = empty_model(folder)
    if folder.weights.is_file():  # on the hub it has yet to be downloaded
        from_published(read_published(folder.weights, shapes_only=True), model.state_dict(), folder.weights)
        _check_synthesis_files(folder)
    if (tokens := len(load_tokenizer(folder))) > (rows := model.config.vocab_size):
        raise UserError(
            f"the tokenizer in {folder.root / BACKBONE} has {tokens} tokens, but the model only {rows} rows"
        )
    settings_text(folder, config)
    device = best_device(config.training.device)
    choose_pass_tokens(config.model.pass_tokens, config, device)
    if config.model.train_module == "flow":
        _check_flow(config, folder)
        return
    check_degrees(model.config, config.parallelism)
    names = choose_converters(config.model.converters, device, model.config)
    if config.model.compile == "on":
        choose_kernels("on", device, names)
    check_targets(model, config.lora, config.lora.also_train)
    if config.data.new_tags:
        _warn_of_growth(folder.with_tags(config.data.new_tags))


def sketch_run(run: Run[CosyVoice3Config]) -> Sketch:
    """Build what a dry run estimates memory and time from."""
    # train.py names this function before the run has set up the environment, which must come before torch.
    from tunebook.models.cosyvoice3.dry_run import build_sketch

    return build_sketch(run)


def _check_grpo(config: CosyVoice3Config, folder: ModelFolder) -> None:
    from tunebook.models.cosyvoice3.preference.grpo_data import check_settings, reading_voice

    check_settings(config.data)
    if _is_local(config) and not folder.flow_weights.is_file():
        raise UserError(f"GRPO listens to its readings, but {folder.root} has no {FLOW_WEIGHTS} to speak with")
    if not reading_voice(config, folder).speaker.any() and config.evaluation.best_by == "similarity":
        raise UserError(f"--evaluation.best-by similarity needs a voice to compare with, but {folder.root} stores none")


def _is_local(config: CosyVoice3Config) -> bool:
    return Path(split_model_name(config.model.path)[0]).expanduser().exists()


def _warn_of_growth(folder: ModelFolder) -> None:
    from tunebook.models.cosyvoice3.export.tags import missing_rows

    if missing := missing_rows(folder):
        warn(
            f"the model's text table has no spare row for {missing} of --data.new-tags, so it grows. tunebook will "
            "speak with the export, but CosyVoice's own code will not load it. If you need that, give fewer tags."
        )


def _check_flow(config: CosyVoice3Config, folder: ModelFolder) -> None:
    from tunebook.models.cosyvoice3.modeling.loading import empty_flow, read_flow
    from tunebook.training.lora import check_targets

    flow = empty_flow(folder)
    # On the hub it may have yet to be downloaded, also where llm.pt has been.
    if folder.flow_weights.is_file() or _is_local(config):
        read_flow(folder, flow, shapes_only=True)
    if (rows := flow.config.vocab_size) < folder.speech_token_size:
        raise UserError(f"{folder.root} has {folder.speech_token_size} speech tokens, but its flow only {rows} rows")
    check_targets(flow, config.lora)


def _check_synthesis_files(folder: ModelFolder) -> None:
    """Refuse damaged weights that training only copies, as they would spoil the export."""
    from safetensors import SafetensorError, safe_open

    from tunebook.models.cosyvoice3.modeling.state_dict_adapter import read_published

    for path in (folder.flow_weights if name == FLOW_WEIGHTS else folder.root / name for name in SYNTHESIS_FILES):
        if path.is_file() and path.suffix == ".pt":
            read_published(path, shapes_only=True)
        elif path.is_file():
            try:
                safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged or cut short ({first_line(error)}): download it again") from error
