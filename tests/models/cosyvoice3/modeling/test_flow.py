"""The flow's packed rows, its files and its settings."""

import functools
import shutil

import numpy as np
import pytest
import torch

from tests.dispatch_guard import Guard, Recorder
from tunebook.data.packing import blank, pack
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.flow_loading import write_random_flow
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling import flow_network
from tunebook.models.cosyvoice3.modeling.flow import Utterance, flow_sample
from tunebook.models.cosyvoice3.modeling.flow_network import ClipAttention, Clips
from tunebook.models.cosyvoice3.modeling.flow_stream import Past
from tunebook.models.cosyvoice3.modeling.loading import load_flow

CPU = torch.device("cpu")


@pytest.fixture
def flow():
    """With weights large enough for every input to show in the output."""
    flow, generator = load_flow(open_folder(DEMO)), torch.Generator().manual_seed(0)
    for parameter in flow.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return flow


@pytest.fixture
def folder(tmp_path):
    return open_folder(str(shutil.copytree(open_folder(DEMO).root, tmp_path / "model")))


def random_sample(rng, count, chunked):
    mel, noise = rng.normal(size=(2, 2 * count, 80))
    draws = {"time": rng.random(), "known_frames": rng.integers(count), "conditioned": rng.random() < 0.8}
    return flow_sample(rng.integers(6561, size=count), mel, rng.normal(size=192), noise=noise, chunked=chunked, **draws)


def gradients(flow, rows):
    flow.zero_grad()
    outputs = [flow(**pack(row), num_items_in_batch=100) for row in rows]
    sum(output.loss for output in outputs).backward()
    return torch.cat([output.velocity for output in outputs]), [p.grad.clone() for p in flow.parameters()]


@pytest.mark.parametrize("seed", range(2))
def test_a_packed_row_equals_its_clips_alone(flow, seed):
    rng = np.random.default_rng(seed)
    counts = rng.permutation([1, 2, 25, 26, *rng.integers(3, 90, 2)])
    samples = [random_sample(rng, count, rng.random() < 0.5) for count in counts]
    together, alone = gradients(flow, [samples]), gradients(flow, [[sample] for sample in samples])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


def test_a_blank_row_reaches_every_weight_and_moves_none(flow):
    _, found = gradients(flow, [[blank(random_sample(np.random.default_rng(0), 5, False), 2)]])
    assert not any(gradient.any() for gradient in found)


@pytest.mark.parametrize("batched", [False, True], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("seed", range(4))
def test_attention_equals_one_mask_over_the_row(batched, seed):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    lengths, chunks = rng.integers(1, 40, 9).tolist(), rng.choice([0, 7], 9).tolist()
    places = [(n, i // size if size else 0) for n, size in enumerate(chunks) for i in range(lengths[n])]
    hidden = torch.tensor([[a != b or j > i for b, j in places] for a, i in places])
    q, k, v = (torch.randn(len(places), 2, 4, generator=generator, requires_grad=True) for _ in range(3))
    weights = (torch.einsum("ihd,jhd->hij", q, k) / 2).masked_fill(hidden, -torch.inf).softmax(2)
    expected = torch.einsum("hij,jhd->ihd", weights, v)
    with Guard():
        attend = ClipAttention(Clips(lengths, CPU), torch.tensor(chunks) if seed % 2 else chunks, batched)
        output = attend(q, k, v)
        ours = torch.autograd.grad(output.square().sum(), (q, k, v))
    assert (len(attend.shapes) < len(lengths)) == batched
    torch.testing.assert_close((output, ours), (expected, torch.autograd.grad(expected.square().sum(), (q, k, v))))


def test_a_pass_on_an_accelerator_gives_the_same_and_reads_no_value(flow, monkeypatch):
    rng = np.random.default_rng(0)
    row = [random_sample(rng, count, chunked) for count, chunked in [(40, True), (60, False), (70, False)]]
    expected = gradients(flow, [row])
    monkeypatch.setattr(flow_network, "ClipAttention", functools.partial(ClipAttention, batched=True))
    with monkeypatch.context() as patch, Guard() as guard:
        for name in "tolist", "numpy":
            patch.setattr(torch.Tensor, name, None)
        found = gradients(flow, [row])
    assert not guard.seen & {"aten::_local_scalar_dense", "aten::nonzero"}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_streamed_frames_do_not_change_when_more_tokens_come(flow):
    rng = np.random.default_rng(0)
    tokens = rng.integers(6561, size=40)
    prompt = [5] * 5, rng.standard_normal((10, 80), np.float32), rng.standard_normal(192, np.float32)
    with Guard():
        early = flow.generate(tokens[:23], *prompt, chunked=True, final=False)
    assert early.shape == (80, 40)
    torch.testing.assert_close(early, flow.generate(tokens, *prompt, chunked=True)[:, :40], atol=1e-4, rtol=0)
    assert (early - flow.generate(tokens, *prompt)[:, :40]).abs().max() > 1e-2


@pytest.mark.parametrize("max_bytes", ["all", "one chunk", "nothing"])
def test_a_stream_makes_only_its_new_frames_while_it_has_room_for_the_past(flow, max_bytes):
    rng = np.random.default_rng(0)
    tokens = rng.integers(6561, size=80)
    prompt = [5] * 5, rng.standard_normal((10, 80), np.float32), rng.standard_normal(192, np.float32)
    options = {"chunked": True, "final": False, "steps": 2}
    past, sizes = Past({"all": 1 << 30, "one chunk": 100 * flow._bytes_kept(), "nothing": 0}[max_bytes]), []
    for count in 23, 30, 48, 73:  # the second ends inside a chunk
        with (
            Guard(),
            flow.decoder.estimator.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0]) // 2)),
        ):
            ours = flow.generate(tokens[:count], *prompt, past=past, **options)
        torch.testing.assert_close(ours, flow.generate(tokens[:count], *prompt, **options), atol=1e-4, rtol=0)
    expected = {"all": [50, 14, 50, 50], "one chunk": [50, 14, 50, 100], "nothing": [50, 64, 100, 150]}
    assert sizes[::2] == expected[max_bytes]


@pytest.mark.parametrize("batched", [False, True], ids=["cpu", "accelerator"])
def test_utterances_come_out_of_one_row_as_they_do_alone(flow, batched, monkeypatch):
    rng, utterances = np.random.default_rng(0), []
    for count, known in (30, 0), (0, 4), (7, 12), (25, 3):
        mel, speaker = rng.standard_normal((2 * known, 80), np.float32), rng.standard_normal(192, np.float32)
        utterances.append(Utterance(rng.integers(6561, size=count), rng.integers(6561, size=known), mel, speaker))
    alone = [flow.generate(*utterance, steps=2) for utterance in utterances]
    monkeypatch.setattr(flow_network, "ClipAttention", functools.partial(ClipAttention, batched=batched))
    with Recorder() as recorder:
        together = flow.generate_batch(utterances, steps=2)
    assert [mel.shape[1] for mel in together] == [60, 0, 14, 50]
    assert recorder.waits == 1, "only the grid of times is read, and that is on the host"
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_no_tokens_give_no_frames_and_too_many_are_refused(flow):
    assert flow.generate([], [], [], np.ones(192)).shape == (80, 0)
    assert flow.generate([1, 2], [], [], np.ones(192), final=False).shape == (80, 0)
    with pytest.raises(UserError, match="at most 300 s"):
        flow.generate([0] * 7501, [], [], np.ones(192))


def test_angles_stay_fp32_when_an_engine_casts_the_model(flow):
    exact = flow._frames([700], [False]).cos
    assert torch.equal(flow.bfloat16()._frames([700], [False]).cos, exact)


def test_dropout_acts_in_training_only():
    row = pack([random_sample(np.random.default_rng(0), 9, False)])
    plain, dropping = (load_flow(open_folder(DEMO), rate) for rate in (0, 0.5))
    assert plain.train()(**row).loss == dropping(**row).loss != dropping.train()(**row).loss


def test_new_weights_follow_the_seed(folder):
    shipped = load_flow(folder).fingerprint
    for seed in 1, 0:
        write_random_flow(folder.root, seed)
        assert (load_flow(folder).fingerprint == shipped) == (seed == 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("decoder.estimator.rotary_embed.inv_freq"), "lacks decoder.estimator.rotary_embed"),
        (lambda state: state.update(extra=torch.ones(1)), "has the unknown extra"),
        (lambda state: state.update({"input_embedding.weight": torch.ones(3, 80)}), "wrong shape for input_embedding"),
        (lambda state: state["input_embedding.weight"].fill_(torch.nan), "not finite"),
    ],
)
def test_loading_is_strict(folder, change, message):
    state = torch.load(folder.root / "flow.pt")
    change(state)
    torch.save(state, folder.root / "flow.pt")
    with pytest.raises(UserError, match=message):
        load_flow(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth: 2", "depth: many", "flow.decoder.estimator.depth must be a whole number"),
        ("depth: 2", "depth: 99999", "depth must be from 1 to 1024"),
        ("dim: 96", "dim: 100", "multiple of 16"),
        ("token_mel_ratio: 2", "token_mel_ratio: 3", "token_mel_ratio must be 2"),
        ("'cosine'", "'linear'", "t_scheduler must be cosine"),
        ("\nflow:", "\nflows:", "no `flow` section"),
    ],
)
def test_a_flow_that_cannot_be_built_is_explained(folder, old, new, message):
    path = folder.root / "cosyvoice3.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_flow(folder)


def section(tmp_path, text):
    (tmp_path / "cosyvoice3.yaml").write_text(f"a: 25\nb: !ref <a> - 23\nc: {{d: [1, !ref <b>]}}\n{text}")
    return ModelFolder(tmp_path, tmp_path / "llm.pt").section("flow")


@pytest.mark.parametrize(
    ("reference", "value"),
    [
        ("<a> * <b>", 50),
        ("(<a> + 1) // -<b>", -13),
        ("<c[d]>", [1, 2]),
        ("<a>/file.pt", "25/file.pt"),
        ("exit(<a>)", "exit(25)"),
        ("9 ** 9 ** <a>", "9 ** 9 ** 25"),
    ],
)
def test_references_resolve_at_any_depth_and_run_nothing(tmp_path, reference, value):
    assert section(tmp_path, f"flow: !new:x.Y\n  inner:\n  - !ref {reference}") == {"inner": [value]}


@pytest.mark.parametrize(
    ("reference", "message"), [("<z>", "does not define"), ("<flow>", "in a circle"), ("<a> / 0", "worked out")]
)
def test_a_bad_reference_is_named(tmp_path, reference, message):
    with pytest.raises(UserError, match=message):
        section(tmp_path, f"flow:\n  inner: !ref {reference}")
