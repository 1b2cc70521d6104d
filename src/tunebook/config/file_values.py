"""What a DeepSpeed JSON or an accelerate file says, in terms of our settings."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FileValue:
    """The value that one key of a launch file gives to a setting."""

    setting: str
    """A dotted name."""
    value: Any
    file: str
    key: str
    written: Any
    """The key's own value in the file."""
    implied: bool = False
    """A default of the file's own program. It gives way to any value that was given."""
    block: str = ""
    """The block to remove from the file, if removing the key is not enough."""

    @property
    def statement(self) -> str:
        return f"{self.file} sets {self.key} to {format_value(self.written)}"

    @property
    def removal(self) -> str:
        return f"remove {self.block or self.key} from {self.file}"


@dataclass
class LaunchFile:
    """What a launch file sets, what of it is not used, and what is refused."""

    name: str
    values: list[FileValue] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Keys that do not apply here and cannot change the result, each with its reason."""
    problems: list[str] = field(default_factory=list)

    def add(self, key: str, written: Any, setting: str, value: Any = None, **options: Any) -> None:
        """Record that `key` decides `setting`, unless it is absent or "auto". By default the value is as written."""
        if is_stated(written):
            value = written if value is None else value
            self.values.append(FileValue(setting, value, self.name, key, written, **options))

    def skip(self, key: str, reason: str) -> None:
        self.unused.append(f"{key} ({reason})")

    def reject(self, key: str, reason: str, remedy: str = "remove it") -> None:
        self.problems.append(f"{self.name}: {key} cannot be used, as {reason}: {remedy}")


def is_stated(value: Any) -> bool:
    return value is not None and value != "auto"


def format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
