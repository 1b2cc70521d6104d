"""`tunebook cosyvoice3 pairs`: sample readings of each text, rank them, and write the best and the worst as a set."""

import shlex
from pathlib import Path

from tunebook.config.base import flag
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import parse_flags
from tunebook.config.sections import TrainingConfig
from tunebook.device.runtime import set_up_device
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_data
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.config.pairs import PairsData, PairsSettings
from tunebook.models.cosyvoice3.config.synthesis import synthesis_precision
from tunebook.models.cosyvoice3.locate import check_local_folder, open_folder
from tunebook.utils import console
from tunebook.utils.files import check_writable, write_json

_SPLIT = "validation_fraction", "test_fraction", "max_validation_clips"


def main(argv: list[str]) -> None:
    settings = parse_flags(PairsSettings(), argv, prog="tunebook cosyvoice3 pairs")
    check_process_count(Ranks.from_environment())
    check_data(settings.data)
    check_local_folder(settings.model.path)
    check_writable(output := Path(settings.output).expanduser(), "--output")

    device = set_up_device(TrainingConfig(device=settings.device), "--device")
    synthesis_precision(settings.precision, device)  # refuses before any download

    from tunebook.models.cosyvoice3.data.prepare_output import claim_output, publish
    from tunebook.models.cosyvoice3.data.report import build_report
    from tunebook.models.cosyvoice3.data.store import read_manifest
    from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
    from tunebook.models.cosyvoice3.preference.candidates import REPORT, choose, describe, make_candidates, summarize
    from tunebook.models.cosyvoice3.preference.texts import CorpusTexts, FileTexts

    folder = open_folder(settings.model.path, "synthesize")
    scoring = ScoringConfig(**vars(settings.evaluation)).following(settings.data)
    with claim_output(output, settings.data.path):
        if not read_manifest(output).get("unfinished") and not (output / REPORT).exists():
            raise UserError(f"--output {output} holds a set from `prepare`, which would be lost. Give another folder.")
        origin = CorpusTexts(settings, folder) if settings.text_file is None else FileTexts(settings, folder)
        scorer = SpeechScorer(scoring, device)  # now, as it must not fail to load after hours of sampling
        readings = make_candidates(origin.texts, settings, folder, scorer, device)
        if not console.is_main_process():
            return
        choices = [choose(candidates, settings) for candidates in readings]
        report = describe(origin.texts, choices, settings, scorer.name)
        console.log_info(summarize(report))
        sources = origin.with_pairs(choices)
    write_json(output / REPORT, report)
    publish(output, sources, build_report(sources))
    console.log_info(f"What Whisper heard is in {output / REPORT}. Train with {_training_flags(settings, output)}")


def _training_flags(settings: PairsSettings, output: Path) -> str:
    """Give the flags that train on the set. They include the split, which a set does not store: the run must test on
    the clips that were left unread for it."""
    words = ["--preset", "dpo", "--model.path", settings.model.path, "--data.path", str(output)]
    for name in _SPLIT:
        if (value := getattr(settings.data, name)) != getattr(PairsData, name):
            words += [flag("data", name), str(value)]
    return shlex.join(words)
