"""The verdict of a run, from its export and its base."""

from pathlib import Path

import torch

from tunebook import report
from tunebook.data.samples import TrainingData
from tunebook.device.memory import free_memory, release_freed_memory
from tunebook.models.deepseek_v3.loading import load_stock, meta_model
from tunebook.models.text_lm.perplexity import BASE, TRAINED, judge_text
from tunebook.models.text_lm.source import TextModelSource
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.context import Run
from tunebook.training.workarounds import outside_zero3


def judge_export(
    checkpoint: Path, run: Run, source: TextModelSource, tokenizer: TextTokenizer, data: TrainingData
) -> None:
    """Compare the export of `checkpoint` with the base, and write judgement.json."""
    config, export = source.config_for(tokenizer), str(run.output_dir / "export")
    models = {} if source.kind == "new" else {BASE: lambda: load_stock(source.name, config)}
    models[TRAINED] = lambda: load_stock(export, config)
    with outside_zero3():
        size = 4 * meta_model(source, config.vocab_size).num_parameters()
        release_freed_memory()
        if 1.5 * size < min(free_memory(device, 1) for device in (run.device, torch.device("cpu"))):
            judge_text(checkpoint, run, models, tokenizer, data)
        elif data.validation:
            reason = f"one rank has too little memory for the whole model's {size / 1e9:,.1f} GB"
            verdict = report.Verdict("not measured", f"{reason}; see the validation curves")
            report.write_judgement(run.output_dir, report.Judgement(verdict))
