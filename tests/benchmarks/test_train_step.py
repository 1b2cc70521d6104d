"""The step's benchmark runs, and counts right. No time is judged here."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen2Config, Qwen2Model

from benchmarks import train_step_counts as counts
from benchmarks import train_step_work as work
from tests.ranks import ROOT

ABSENT = "tyro deepspeed datasets soundfile xxhash tensorboard pyarrow onnxruntime torchaudio av chardet jiwer"


@pytest.mark.launch
def test_it_runs_with_only_the_model_libraries_and_both_sides_agree(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT.split()}))\n")
    paths = os.pathsep.join(map(str, [tmp_path, ROOT / "benchmarks", ROOT / "src"]))
    env = os.environ | {"PYTHONPATH": paths, "TUNEBOOK_SPEECH": str(tmp_path / "absent"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "benchmarks/train_step.py", "--json", "--tiny", "--steps", "1"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["prompts_en_lengths"] == "fitted"
    for row in result["full"], result["lora"]:
        assert min(row["speedup"], row["fraction_of_peak"], row["memory_ratio"]) > 0
        assert row["largest_disagreement"] < 1e-4


@pytest.mark.parametrize("frozen", [False, True])
def test_the_count_of_flops_is_torch_s_for_a_stock_model(frozen):
    sizes = work.Sizes(50, 32, 64, 3, 4, 2)
    utterance = work.Utterance(np.arange(7), np.arange(4), np.arange(20), interleave=False)
    model = Qwen2Model(Qwen2Config(**vars(sizes), attn_implementation="eager"))
    head = torch.nn.Linear(32, work.SPEECH_VOCABULARY, bias=False).requires_grad_(not frozen)
    if frozen:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[f"{x}_proj" for x in "qkvo"]))
    with FlopCounterMode(display=False) as counter:
        hidden = model(inputs_embeds=torch.ones(1, len(utterance), 32, requires_grad=True)).last_hidden_state
        head(hidden[0, -21:]).sum().backward()
    masked = 3 * 12 * 32 * len(utterance) * (len(utterance) - 1) // 2  # eager attention computes the future too
    counted = work.flops([[utterance]], sizes, 4 * frozen, skipping=False)
    assert counted == pytest.approx(counter.get_total_flops() - masked, rel=1e-4)
    one, two = (work.flops([[utterance] * n], sizes, 4 * frozen) for n in (1, 2))
    assert two - one < one < counted


def test_the_recorded_lengths_are_read_without_an_audio_library(prompts_en, monkeypatch):
    import soundfile

    monkeypatch.setattr(work, "SPEECH", prompts_en)
    corpus = work.utterances("prompts-en", 1000, seed=0)
    assert len(corpus[0].speech) == np.ceil(25 * soundfile.info(prompts_en / "audio/activated.flac").duration)


def test_the_counter_sees_operations_and_waits_but_no_views():
    x, counter = torch.ones(4), counts.Counter()
    with counter.counting():
        (x.view(2, 2) + 1).tolist()
        x.sum().item()
    assert (counter.counts[counts.OUTSIDE], counter.counts[counts.WAITS]) == (3, 2)


def test_a_batch_is_filled_to_1000_padded_speech_tokens_whatever_its_text():
    counts = [100] * 12 + [250] * 3 + [251, 750, 1100]
    corpus = [work.Utterance(np.arange(7), np.arange(90), np.arange(count), False) for count in counts]
    batches = [[len(x.speech) for x in batch] for batch in work.cosyvoice_batches(corpus, 2000, seed=0)]
    assert batches == [[100] * 10, [100, 100, 250, 250], [250, 251], [750], [1100]]
