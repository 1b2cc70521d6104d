"""What a DeepSpeed JSON or an accelerate file says, in terms of our settings."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FileValue:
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
    """What has to leave the file with the key."""

    @property
    def statement(self) -> str:
        return f"{self.file} sets {self.key} to {shown(self.written)}"

    @property
    def removal(self) -> str:
        return f"remove {self.block or self.key} from {self.file}"


@dataclass
class LaunchFile:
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

    def pass_over(self, key: str, reason: str) -> None:
        self.unused.append(f"{key} ({reason})")

    def reject(self, key: str, reason: str, remedy: str = "remove it") -> None:
        self.problems.append(f"{self.name}: {key} cannot be used, as {reason}: {remedy}")


def is_stated(value: Any) -> bool:
    return value is not None and value != "auto"


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
