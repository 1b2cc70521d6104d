"""The flow against the reference's tensors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tunebook.data.packing import pack
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.flow import _fixed_noise, flow_sample
from tunebook.models.cosyvoice3.modeling.loading import empty_flow, load_flow

pytestmark = pytest.mark.golden


@pytest.fixture(scope="module")
def tensors(golden):
    return load_file(golden / "golden/flow.safetensors")


@pytest.fixture
def flow(golden):
    return load_flow(open_folder(str(golden / "tiny-model"), "synthesize"))


def close(ours, theirs, tolerance):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def outputs_of(flow, *names):
    seen = {name: [] for name in names}
    for name in names:
        flow.get_submodule(name).register_forward_hook(lambda _m, _i, output, name=name: seen[name].append(output))
    return seen.values()


@pytest.mark.parametrize("case", ["full", "chunked"])
def test_loss_layers_and_gradients(golden, tensors, flow, case):
    batch = {key.removeprefix("train.").removeprefix(f"{case}."): value for key, value in tensors.items()}
    counts = batch["speech_token_len"].tolist()
    samples = [
        flow_sample(
            batch["speech_token"][n, :count].numpy(),
            batch["speech_feat"][n, : 2 * count].numpy(),
            batch["embedding"][n].numpy(),
            noise=batch["noise"][n, :, : 2 * count].T.numpy(),
            time=batch["t"].flatten()[n].item(),
            known_frames=batch["prefix_len"][n].item(),
            conditioned=batch["cfg_draw"][n].item() > flow.config.unconditional_rate,
            chunked=batch["streaming_draw"].item() < 0.5,
        )
        for n, count in enumerate(counts)
    ]
    inner = (f"decoder.estimator.{name}" for name in ("time_embed", "input_embed", "transformer_blocks.0"))
    speaker, lookahead, time, embedded, block = outputs_of(
        flow, "spk_embed_affine_layer", "pre_lookahead_layer", *inner
    )
    output = flow(**pack(samples))
    output.loss.backward()

    def valid(padded, rate=2):
        return torch.cat([row[: rate * count] for row, count in zip(padded, counts, strict=True)])

    close(speaker[0], batch["speaker"], 2e-5)
    close(lookahead[0], valid(batch["lookahead"], rate=1), 2e-5)
    close(time[0], batch["time_embed"], 2e-4)
    close(embedded[0], valid(batch["input_embed"]), 2e-4)
    close(block[0], valid(batch["block0"]), 2e-4)
    close(output.velocity, valid(batch["velocity"].transpose(1, 2)), 2e-4)
    assert output.loss.item() == pytest.approx(batch["loss"].item(), rel=1e-5)
    gradients = {name: parameter.grad for name, parameter in flow.named_parameters()}
    stored = [key for key in batch if key.startswith("grad.")]
    assert stored
    for key in stored:
        close(gradients[key.removeprefix("grad.")], batch[key], 5e-5)
    norms = json.loads((golden / "golden/flow.json").read_text())["grad_norms"][case]
    assert {name: gradient.norm().item() for name, gradient in gradients.items()} == pytest.approx(norms, rel=1e-4)


def test_fixed_noise(tensors):
    close(_fixed_noise()[:400].T, tensors["fixed_noise.head"].reshape(80, -1), 1e-5)
    close(_fixed_noise()[-8:].T, tensors["fixed_noise.tail"].reshape(80, -1), 1e-5)


def test_inference(tensors, flow):
    given = {key.removeprefix("infer."): value for key, value in tensors.items()}
    tokens, speaker = given["tokens"].flatten(), given["embedding"]
    prompt = given["prompt_tokens"].flatten(), given["prompt_mel"]
    (velocities,) = outputs_of(flow, "decoder.estimator")
    close(flow.generate(tokens, *prompt, speaker, steps=10), given["mel_full"], 5e-4)
    close(velocities[0].reshape(2, -1, 80).transpose(1, 2), given["first_velocity"], 2e-4)
    close(flow.generate(tokens, *prompt, speaker, chunked=True, steps=10), given["mel_chunked"], 5e-4)
    close(flow.generate(tokens.tolist(), [], [], speaker, steps=10), given["mel_no_prompt"], 5e-4)
    so_far = tokens[: given["mel_partial"].shape[1] // 2 + flow.config.lookahead]
    close(flow.generate(so_far, *prompt, speaker, chunked=True, final=False, steps=10), given["mel_partial"], 5e-4)


def test_real_size_keys_and_shapes(golden, tmp_path):
    shutil.copyfile(golden / "real-config.yaml", tmp_path / "cosyvoice3.yaml")
    state = empty_flow(ModelFolder(tmp_path, tmp_path / "llm.pt")).state_dict()
    shapes = json.loads((golden / "real-shapes.json").read_text())["flow.pt"]
    assert {name: list(tensor.shape) for name, tensor in state.items()} == shapes
