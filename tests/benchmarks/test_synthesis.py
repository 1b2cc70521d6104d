import torch

from benchmarks import synthesis
from benchmarks.train_step_work import describe_model
from tunebook.models.cosyvoice3 import Voice
from tunebook.models.cosyvoice3.inference.decoding import decode

CPU = torch.device("cpu")


def test_the_baseline_draws_the_same_tokens(tmp_path):
    sizes, *others = synthesis.TINY
    networks = synthesis.Networks(describe_model(sizes, tmp_path / "model"), *others, CPU)
    requests = synthesis.make_requests(2, 0.8, Voice(speaker=None, tokens=(3, 4)))
    ours = decode(networks.synthesizer("fp32", 1).decoder, requests, synthesis.SAMPLING)
    assert [result.tokens for result in ours] == [networks.decode_stock(request) for request in requests]
    assert [len(result.tokens) for result in ours] == [15, 25]


def test_each_way_has_its_row():
    timings = synthesis.measure(CPU, tiny=True, sentences=2, seconds=0.2, prompt_seconds=0.1, ways=[("int8", 2)])
    rows = synthesis.table(timings).splitlines()[2:]
    assert [row.split(" | ")[0] for row in rows] == ["| CosyVoice's way", "| Batch of 2, int8, 2 steps"]
    assert all(min(timing.lm, timing.flow, timing.vocoder) > 0 for timing in timings)
