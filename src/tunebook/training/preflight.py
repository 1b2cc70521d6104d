"""Checks of a run that its settings alone cannot decide, made before the model loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunebook.errors import UserError, first_line, nearest


def check_base_is_safe(base: str | Path, output: str | Path, *written: str) -> None:
    """`written` names the recipe's own model files in the output folder, beside export/."""
    base, output = (Path(path).expanduser().resolve() for path in (base, output))
    if base == output or any(base.is_relative_to((output / name).resolve()) for name in ("export", *written)):
        raise UserError(f"a run in {output} would overwrite the model that it starts from: use another output folder")


def check_trackers(names: Sequence[str]) -> None:
    from transformers.integrations import get_available_reporting_integrations

    available = get_available_reporting_integrations()
    if missing := [name for name in names if name not in available]:
        raise UserError(f"--training.report-to: {', '.join(missing)} is not installed; there is {', '.join(available)}")


def check_deepspeed_json(document: dict[str, Any], name: str | None) -> None:
    """Let DeepSpeed parse the JSON now. It would pass over an unknown top-level key without a word."""
    from deepspeed import DeepSpeedConfig
    from pydantic import ValidationError

    # The batch size depends on ranks that DeepSpeed has yet to meet.
    watched = _Watched(document | {"train_batch_size": None})
    try:
        DeepSpeedConfig(watched)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{name}: DeepSpeed rejects {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from error
    except Exception as error:  # it also raises AssertionError, ValueError and its own types
        raise UserError(f"{name}: DeepSpeed rejects it: {first_line(error)}") from error
    if unknown := [str(key) for key in document if key not in watched.asked]:
        raise UserError(f"{name}: DeepSpeed has no setting {unknown[0]}. {nearest(unknown[0], watched.asked)}")


class _Watched(dict[str, Any]):
    """Notes the keys that are looked up."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return self
