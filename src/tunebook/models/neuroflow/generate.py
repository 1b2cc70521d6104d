"""`tunebook neuroflow generate`: a trained model continues a text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from tunebook.config.base import Count, Seed, Settings
from tunebook.config.parse import parse_flags
from tunebook.config.sections import DeviceName, ModelSource, TrainingConfig
from tunebook.errors import UserError
from tunebook.utils.console import warn
from tunebook.utils.hub import check_model_name


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Settings):
    ALIASES: ClassVar = {"--model": "--model.path"}

    model: ModelSource = ModelSource()
    prompt: str = ""
    """The text to continue. Without one, the model starts a text of its own."""
    tokenizer: str = ""
    """The tokenizer, for a model that has none of its own."""
    max_new_tokens: Count = 64
    """Stop after this many tokens, if the model has not ended the text."""
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.8
    """The sampling temperature. A higher one gives more varied text. 0 always takes the most likely token."""
    top_k: Annotated[int, Field(ge=0)] = 40
    """Sample only from this many of the most likely tokens. 0 is no limit."""
    top_p: Annotated[float, Field(ge=0.001, le=1)] = 1.0
    """Sample only from the most likely tokens that together have this probability."""
    seed: Seed = 42
    """The random seed for sampling."""
    device: DeviceName = "auto"
    """The kind of device. auto takes the first available of npu, cuda and cpu."""

    def problems(self) -> list[str]:
        found = []
        if 0 < self.temperature < 0.001:
            found.append(f"--temperature must be 0, or at least 0.001, not {self.temperature}")
        if not self.temperature:
            found += self.without_effect("", "top_k", "top_p", "seed", reason="with --temperature 0")
        return found + ([] if self.model.path else ["--model.path is needed"])


def main(argv: list[str]) -> None:
    description = "Continue a text with a run's folder, a model folder, an .nfv1 file or a model on the hub."
    settings = parse_flags(GenerateSettings(), argv, prog="tunebook neuroflow generate", description=description)
    if any("\ud800" <= character <= "\udfff" for character in settings.prompt):
        raise UserError("--prompt is not UTF-8: set the terminal's encoding to that")
    check_model_name(settings.model.path)

    from tunebook.device.runtime import set_up_device

    device = set_up_device(TrainingConfig(device=settings.device), "--device")

    import torch

    from tunebook.models.neuroflow.config import TextModelConfig
    from tunebook.models.neuroflow.loading import load_model, missing_tensors, open_source
    from tunebook.models.text_lm.generation import generate
    from tunebook.text.tokenizers import open_tokenizer

    export = Path(settings.model.path).expanduser() / "export"
    source = open_source(TextModelConfig(path=str(export) if export.is_dir() else settings.model.path))
    if source.kind == "new":
        raise UserError(f"{source.name} describes a model, but holds no weights: give a run's output folder")
    if missing := missing_tensors(source):
        raise UserError(f"NeuroFlow did not save {missing[-1]} and others in {source.name}: train from it first")
    if (tokenizer := open_tokenizer(settings.tokenizer) if settings.tokenizer else source.tokenizer) is None:
        raise UserError(f"{source.name} holds no tokenizer: name the one that it was trained with in --tokenizer")
    source.check_tokenizer(tokenizer, "--tokenizer")
    ids = [*([] if tokenizer.bos_id is None else [tokenizer.bos_id]), *tokenizer.encode(settings.prompt)]
    if not ids:
        raise UserError("this model has no beginning-of-text token, so it needs a --prompt")
    positions_left = source.max_positions + 1 - len(ids) if source.max_positions else settings.max_new_tokens
    if positions_left < 1:
        raise UserError(f"--prompt has {len(ids):,} tokens, but the model has {source.max_positions:,} positions")

    model = load_model(source, tokenizer).eval().to(device)
    torch.manual_seed(settings.seed)
    count = min(positions_left, settings.max_new_tokens)
    new = generate(model, tokenizer, ids, count, settings.temperature, settings.top_k, settings.top_p)
    print(tokenizer.decode(ids + new))
    if len(new) == positions_left < settings.max_new_tokens:
        warn(f"the text ends at the model's {source.max_positions:,} positions: shorten --prompt or --max-new-tokens")
