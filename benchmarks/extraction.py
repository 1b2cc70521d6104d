"""Times real time for speech tokens and speaker vectors, at the published sizes with random weights: batches on the
device, beside one clip at a time in onnxruntime on all cores. Decoding is counted, and loading is not.

python -m benchmarks.extraction
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile
import torch

from benchmarks.extraction_graphs import write_speaker_encoder, write_tokenizer
from benchmarks.train_step_work import Sizes, describe_model
from tunebook.audio.clip import AudioRef
from tunebook.device.runtime import choose_device
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER, SPEECH_TOKENIZER
from tunebook.models.cosyvoice3.data.extract import extractor, one_torch_thread
from tunebook.models.cosyvoice3.data.store import reference_columns
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.modeling import frontend

SHARD_CLIPS, SINGLE_CLIPS = 128, 12


def write_clips(folder: Path, lengths: np.ndarray) -> list[dict[str, Any]]:
    """Cut clips of these lengths, in seconds, from the demo's speech, and return the rows that extraction takes."""
    waves, (rate, *_) = zip(*map(soundfile.read, sorted(demo_clips().glob("*.ogg"))), strict=True)
    speech, rng, rows = np.concatenate(waves), np.random.default_rng(0), []
    for number, samples in enumerate((lengths * rate).astype(int)):
        start = rng.integers(len(speech) - samples)
        soundfile.write(path := folder / f"{number}.flac", speech[start : start + samples], rate)
        rows.append(reference_columns(AudioRef(str(path))) | {"need_tokens": True, "need_vector": True})
    return rows


def measure(device: torch.device, tiny: bool = False, shards: int = 4) -> dict[str, float]:
    """Time both ways, and count the tokens in which they differ. A CPU takes the accelerators' way too."""
    lengths = 1 + 19 * np.random.default_rng(0).beta(1.5, 4.2, SINGLE_CLIPS if tiny else SHARD_CLIPS)  # a mean of 6 s
    with tempfile.TemporaryDirectory() as scratch, one_torch_thread():
        folder, rows = describe_model(Sizes(), Path(scratch, "model")), write_clips(Path(scratch), lengths)
        write_tokenizer(folder.root / SPEECH_TOKENIZER, *((128, 2) if tiny else ()))
        if not tiny:
            write_speaker_encoder(folder.root / SPEAKER_ENCODER)

        def run(config: SpeechDataConfig, on: torch.device, rows: list[Any], rounds: int) -> tuple[float, np.ndarray]:
            with extractor(config, folder, on) as (extract, _):
                list(extract(rows if rounds > 1 else rows[:1]))
                start = time.perf_counter()
                results = [result for _ in range(rounds) for result in extract(rows)]
                speed = sum(result["seconds"] for result in results) / (time.perf_counter() - start)
            return speed, np.concatenate([result["speech_tokens"] for result in results[:SINGLE_CLIPS]])

        with mock.patch.object(frontend, "ACCELERATORS", (device.type,)):
            # Naming the device makes it an error if the batches cannot be used.
            batched, tokens = run(SpeechDataConfig(extract_on=device.type), device, rows, max(2, shards))
        single, wanted = run(SpeechDataConfig(processes=1), torch.device("cpu"), rows[:SINGLE_CLIPS], 1)
    return {"batched": batched, "single": single, "tokens": len(wanted), "differing": int((tokens != wanted).sum())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("auto", "npu", "cuda", "cpu"), default="auto")
    parser.add_argument("--shards", type=int, default=4, help=f"of {SHARD_CLIPS} clips, that are timed; at least 2")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check that the benchmark runs")
    options = parser.parse_args()
    print(json.dumps(measure(choose_device(options.device, "--device"), options.tiny, options.shards)))


if __name__ == "__main__":
    main()
