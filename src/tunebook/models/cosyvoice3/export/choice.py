"""choice.json: which of the networks that `voice` has tuned are in its export, and why."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tunebook.utils.files import write_json
from tunebook.utils.manifest import read_manifest

FORMAT = 1
CHOICE = "choice.json"
NETWORKS = {"llm": "LM", "flow": "flow"}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The content of choice.json. A list of networks has the LM first."""

    checkpoints: dict[str, str]
    """The best checkpoint of each trained network, relative to the file."""
    settings: dict[str, Any]
    """The settings that may have changed since the checkpoints were saved."""
    by: Literal["speech", "loss"] = "loss"
    reason: str = ""
    clips: int = 0
    """The number of validation clips that each candidate spoke."""
    candidates: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """Each candidate's scores on them. One that was not transcribed has only a similarity."""
    chosen: Sequence[str]
    """The networks that validation chose."""
    kept: Sequence[str]
    """The networks in the export: those chosen, or none if the test clips showed them to be worse."""
    reference: bool = False
    """Whether the export speaks best with `synthesize --reference`."""

    def __post_init__(self) -> None:
        if not self.checkpoints or not {*self.kept} <= {*self.chosen} <= {*self.checkpoints} <= {*NETWORKS}:
            raise ValueError("it names a network that was not trained")

    @property
    def content(self) -> str:
        """Say what the export holds."""
        return f"the export has {describe_networks(self.kept)}"


def describe_networks(tuned: Sequence[str]) -> str:
    if not tuned:
        return "the base's networks with the stored voice"
    return f"the tuned {' and '.join(NETWORKS[network] for network in tuned)}"


def write_choice(run: Path, choice: Choice) -> None:
    write_json(run / CHOICE, {"format": FORMAT, **asdict(choice)})


def read_choice(run: Path) -> Choice | None:
    """Read a folder's choice.json. Only a folder of `voice` has one."""
    if not (path := run / CHOICE).exists():
        return None
    return read_manifest(path, Choice, version=FORMAT, advice="Delete it, and give the `voice` command again.")
