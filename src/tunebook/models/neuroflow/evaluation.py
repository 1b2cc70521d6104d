"""The verdict of a run, from its export and its base."""

from pathlib import Path

from tunebook.data.samples import TrainingData
from tunebook.models.neuroflow.config import TextModelConfig
from tunebook.models.neuroflow.loading import load_model
from tunebook.models.neuroflow.source import Source, open_source
from tunebook.models.text_lm.perplexity import BASE, TRAINED, judge_text
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.context import Run


def judge_export(checkpoint: Path, run: Run, source: Source, tokenizer: TextTokenizer, data: TrainingData) -> None:
    """Writes judgement.json, which report.html shows. `checkpoint` is the path that was exported."""
    seed, export = run.config.training.seed, TextModelConfig(path=str(run.output_dir / "export"))
    systems = {} if source.kind == "new" else {BASE: lambda: load_model(source, tokenizer, seed)}
    systems[TRAINED] = lambda: load_model(open_source(export), tokenizer, seed)
    judge_text(checkpoint, run, systems, tokenizer, data)
