"""`tunebook cosyvoice3 prepare`: extract tokens ahead of training, into a set that `--data.path` opens."""

from dataclasses import dataclass, field
from pathlib import Path

from tunebook.config.base import Settings
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import parse_flags
from tunebook.config.sections import ModelSource
from tunebook.device.runtime import choose_device
from tunebook.models.cosyvoice3.checks import check_data
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils import console
from tunebook.utils.files import check_writable


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Settings):
    """Turn recordings into a prepared set, and report on them. The same command again redoes only what changed."""

    model: ModelSource = ModelSource(path=PUBLISHED_MODEL)
    data: SpeechDataConfig = field(default=SpeechDataConfig())
    output: str = ""
    """The folder for the set: a new or empty one, or one that this command wrote."""
    parquet: bool = False
    """Also write CosyVoice's parquet shards and data.list, with the audio, into OUTPUT/parquet."""
    mels: bool = False
    """Also store each clip's mel spectrogram (0.06 GB per hour), so that training the flow needs no audio files."""

    def problems(self) -> list[str]:
        found = self.data.without_effect(
            "data", "weights", "new_tags", reason="on a prepared set; give it when training"
        )
        return found + ([] if self.output else ["--output is needed"])


def main(argv: list[str]) -> None:
    config = parse_flags(PrepareConfig(), argv, prog="tunebook cosyvoice3 prepare")
    check_process_count(Ranks.from_environment())
    check_data(config.data)
    check_writable(output := Path(config.output).expanduser(), "--output")
    folder = open_folder(config.model.path, "prepare")
    choose_device(config.data.extract_on, "--data.extract-on")

    from tunebook.models.cosyvoice3.data.mels import write_mels
    from tunebook.models.cosyvoice3.data.parquet import write_parquet
    from tunebook.models.cosyvoice3.data.prepare_output import PARQUET, claim_output, publish
    from tunebook.models.cosyvoice3.data.report import build_report, summarize
    from tunebook.models.cosyvoice3.data.sources import open_sources
    from tunebook.models.cosyvoice3.data.store import RECORDINGS

    with claim_output(output, config.data.path):
        sources = open_sources(config.data, folder, output / RECORDINGS)
        if config.mels:
            for source in sources:
                write_mels(source, folder, output)
    if not console.is_main_process():
        return
    report = build_report(sources)
    console.log_info(summarize(report, config.data))
    publish(output, sources, report)
    if config.parquet:
        write_parquet(sources, output / PARQUET)
        if any(source.prepared.pairs() is not None for source in sources):
            console.warn("the parquet shards hold the recordings only; the pairs are in the prepared set")
        console.log_info(f"CosyVoice's shards are listed in {output / PARQUET / 'data.list'}")
    elif (output / PARQUET).exists():
        console.warn(f"{output / PARQUET} is from an earlier run; --parquet writes it again")
    console.log_info(f"The full report is {output / 'data_report.json'}. Train with --data.path {output}")
