"""The end of a run: its export as a model folder and as NeuroFlow's own file, and the verdict on it."""

from pathlib import Path

from safetensors import SafetensorError

from tunebook.data.samples import TrainingData
from tunebook.errors import UserError, first_line
from tunebook.models.neuroflow.config import FINAL, TextModelConfig
from tunebook.models.neuroflow.loading import describe_for_nfv1, load_model, open_source
from tunebook.models.neuroflow.model import NeuroFlowConfig
from tunebook.models.neuroflow.nfv1 import MAX_TENSOR_BYTES, read_nfv1, to_lmh2, write_nfv1
from tunebook.models.text_lm.perplexity import BASE, TRAINED, judge_text
from tunebook.models.text_lm.source import TextModelSource
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.context import Run
from tunebook.training.export import (
    check_base,
    check_target,
    describe,
    export_adapter,
    jobs_of,
    keep_aside,
    new_export,
    with_trained_weights,
)
from tunebook.training.pretrained import quietly
from tunebook.utils.console import log_info, warn


def export_checkpoint(path: Path, run: Run, source: TextModelSource, tokenizer: TextTokenizer) -> None:
    """Write export/ with the tokenizer, adapter/ for a LoRA run, and model_final.nfv1 for a NeuroFlow model."""
    checkpoint, lora = Checkpoint.open(path), run.config.lora
    written = [run.output_dir / "export", *[run.output_dir / "adapter"] * lora.enabled]
    for target in written:
        check_target(target, {"checkpoint": path})
    model = load_model(source, tokenizer, run.config.training.seed)
    check_base(checkpoint, source.name, model.fingerprint, "Restore it, and give the same command again.")
    model = with_trained_weights(model, checkpoint, lora)
    description = describe(checkpoint, source.name)
    if (run.output_dir / FINAL).exists() and jobs_of(written[0]) != {checkpoint.job}:
        keep_aside(run.output_dir / FINAL, f"the earlier {FINAL} may be of another run")
    if lora.enabled:
        export_adapter(model, written[1], description)
        model = model.merge_and_unload()
    with new_export(written[0], description) as temporary, quietly():
        try:
            model.save_pretrained(temporary)
        except SafetensorError as error:
            raise UserError(f"cannot write {written[0]}; is the disk full? ({first_line(error)})") from error
        tokenizer.save(temporary)
    if isinstance(source.config, NeuroFlowConfig):
        tensors = to_lmh2(model, read_nfv1(Path(source.name), verify=False)[0] if source.kind == "nfv1" else None)
        if max(tensor.nbytes for tensor in tensors.values()) > MAX_TENSOR_BYTES:
            warn(f"there is no {FINAL}, as that format cannot hold a tensor of 4 GB: use {written[0]}")
        else:
            written.append(run.output_dir / FINAL)
            write_nfv1(written[-1], tensors, describe_for_nfv1(model.config, tokenizer))
    log_info(f"Exported {path.name} to {' and '.join(map(str, written))}")


def judge_export(
    checkpoint: Path, run: Run, source: TextModelSource, tokenizer: TextTokenizer, data: TrainingData
) -> None:
    """Compare the export of `checkpoint` with the base, and write judgement.json."""
    seed, export = run.config.training.seed, TextModelConfig(path=str(run.output_dir / "export"))
    models = {} if source.kind == "new" else {BASE: lambda: load_model(source, tokenizer, seed)}
    models[TRAINED] = lambda: load_model(open_source(export), tokenizer, seed)
    judge_text(checkpoint, run, models, tokenizer, data)
