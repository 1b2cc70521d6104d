"""The verdict of a run, from its export and its base."""

from pathlib import Path

import torch

from tunebook import report
from tunebook.data.samples import TrainingData
from tunebook.device.cpu.allocator import release_freed_memory
from tunebook.device.memory import free_memory
from tunebook.models.deepseek_v3.building import load_stock
from tunebook.models.deepseek_v3.dry_run import unweighted
from tunebook.models.text_lm.perplexity import BASE, TRAINED, judge_text
from tunebook.models.text_lm.source import Source
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.context import Run
from tunebook.training.workarounds import outside_zero3


def judge_export(checkpoint: Path, run: Run, source: Source, tokenizer: TextTokenizer, data: TrainingData) -> None:
    """Writes judgement.json, which report.html shows. `checkpoint` is the path that was exported."""
    config, export = source.sized_config(tokenizer), str(run.output_dir / "export")
    systems = {} if source.kind == "new" else {BASE: lambda: load_stock(source.name, config)}
    systems[TRAINED] = lambda: load_stock(export, config)
    with outside_zero3():
        size = 4 * unweighted(source, config.vocab_size).num_parameters()
        release_freed_memory()
        if 1.5 * size < min(free_memory(device, 1) for device in (run.device, torch.device("cpu"))):
            judge_text(checkpoint, run, systems, tokenizer, data)
        elif data.validation:
            reason = f"one rank has no room for the whole model's {size / 1e9:,.1f} GB; see the validation curves"
            report.write_judgement(run.output_dir, report.Judgement(report.Verdict("not measured", reason)))
