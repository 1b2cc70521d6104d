"""builtin:small speaks, and the first run changes its voice."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.ranks import ROOT, refusal, train
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import log_mel_24k
from tunebook.audio.metrics import count_errors
from tunebook.audio.transcribe import Transcriber
from tunebook.models.cosyvoice3.constants import SMALL
from tunebook.models.cosyvoice3.demo import SMALL_FILES
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.voice.sizing import choose_sizes, network_widths


def error_rate(texts, clips):
    """Hear the clips in one window, which takes Whisper no longer than one of them."""
    joined = np.concatenate([np.pad(clip.mono(), (0, clip.rate // 2)) for clip in clips])
    [heard] = Transcriber("openai/whisper-tiny", "en")([decode.Audio(joined[None], clips[0].rate)])
    counts = count_errors(" ".join(texts), heard, "en")
    return counts.errors / counts.units


def spectrum(clips):
    """The long-term mean of the log-mel."""
    return log_mel_24k(torch.from_numpy(np.concatenate([clip.mono() for clip in clips]))).mean(0).numpy()


def test_it_is_at_most_15_mb():
    assert 5e6 < sum(path.stat().st_size for path in SMALL_FILES.rglob("*") if path.is_file()) <= 15e6


@pytest.mark.slow
def test_it_says_new_sentences():
    texts = [
        "The children walked down to the river this morning.",
        "I think that we should leave before the rain comes.",
        "Would you like another cup of tea?",
        "My brother found a little black dog in the garden.",
    ]
    synthesizer = Synthesizer.load(SMALL)
    speeches = synthesizer.speak(texts, synthesizer.voice())
    assert not any(speech.hit_limit for speech in speeches)
    assert error_rate(texts, [decode.Audio(speech.wave[None], speech.rate) for speech in speeches]) < 0.25


@pytest.mark.slow
@pytest.mark.launch
def test_the_first_run_needs_no_network_and_its_samples_speak_in_the_new_voice(tmp_path):
    env = os.environ | {"TUNEBOOK_PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    done = subprocess.run([ROOT / "scripts/run_train.sh"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, "warning" in done.stdout + done.stderr) == (0, False), done.stdout + done.stderr
    out = tmp_path / "out/small"
    assert (out / "adapter/adapter_model.safetensors").is_file()

    clips = json.loads((out / "evaluation/scores.json").read_text())["clips"]
    real, base, tuned = (
        [decode.load(AudioRef(str(out / "evaluation" / clip["systems"][name]["audio"]))) for clip in clips]
        for name in clips[0]["systems"]
    )
    assert (out / "report.html").read_text().count("<audio") == 3 * len(clips) > 0
    assert error_rate([clip["text"] for clip in clips], tuned) < 0.35
    before, after = (np.abs(spectrum(side) - spectrum(real)).mean() for side in (base, tuned))
    assert after < 0.75 * before


def test_voice_raises_the_learning_rates_for_narrow_networks():
    published, small = choose_sizes(np.ones(9)), choose_sizes(np.ones(9), network_widths(open_folder(SMALL)))
    for network, ratio in ("llm", 896 / 128), ("flow", 1024 / 192):
        assert small[network]["optimizer.lr"] == pytest.approx(ratio * published[network]["optimizer.lr"], rel=0.05)


def test_a_table_of_tokens_with_no_audio_trains_the_lm_and_not_the_flow(tmp_path):
    tokens = [[3 + row] * 30 for row in range(4)] + [None]
    pq.write_table(
        pa.table({"text": [f"Row {word}." for word in "abcde"], "speech_token": tokens}), tmp_path / "t.parquet"
    )
    flags = "--model.path", SMALL, "--data.path", tmp_path / "t.parquet", "--data.validation-fraction", 0
    flags += "--training.steps", 1, "--evaluation.samples", 0
    train(tmp_path / "lm", *flags)
    report = json.loads((tmp_path / "lm/data_report.json").read_text())
    assert (report["kept"], list(report["dropped"])) == (4, ["no_speech_tokens"])
    assert "audio" in refusal(tmp_path / "flow", *flags, "--model.train-module", "flow")
