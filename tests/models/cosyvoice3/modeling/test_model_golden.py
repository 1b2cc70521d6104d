"""The layouts and the LM against the reference implementation's outputs."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tunebook.config.sections import OptimizerConfig
from tunebook.data.packing import IGNORE, pack
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import empty_model, load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import published_name, to_published
from tunebook.training.optimizers import build_optimizer

pytestmark = pytest.mark.golden
cases = pytest.mark.parametrize("case", ["uni", "bi", "mixed"])


@pytest.fixture(scope="module")
def lm(golden):
    return load_file(golden / "golden/lm.safetensors")


@pytest.fixture(scope="module")
def facts(golden):
    return json.loads((golden / "golden/lm.json").read_text())


@pytest.fixture(scope="module")
def folder(golden):
    return open_folder(str(golden / "tiny-model"))


def batch(lm, folder, case):
    layout = Layout(folder.speech_token_size, folder.mix_ratio)
    parts = [
        [row[:length].numpy() for row, length in zip(lm[name], lm[f"{name}_len"], strict=True)]
        for name in ("instruct_token", "text_token", "speech_token")
    ]
    return pack([layout.build(*sample) for sample in zip(*parts, lm[f"{case}.coin"].tolist(), strict=True)])


def unpadded(lm, case, name):
    return torch.cat([row[:length] for row, length in zip(lm[f"{case}.{name}"], lm[f"{case}.lengths"], strict=True)])


def assert_close(ours, theirs, atol=0.0, rtol=0.0):
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=rtol, check_dtype=False)


@cases
def test_layouts(lm, folder, case):
    ours = batch(lm, folder, case)
    assert list(ours["segments"].lengths) == lm[f"{case}.lengths"].tolist()
    assert ours["input_ids"][0].equal(unpadded(lm, case, "ids"))
    assert ours["is_speech"][0].long().equal(unpadded(lm, case, "kind"))
    assert ours["labels"][0].masked_fill(ours["labels"][0] == IGNORE, -1).equal(unpadded(lm, case, "targets"))


@cases
def test_hidden_states_logits_and_accuracy(lm, folder, case):
    model, inputs, seen = load_model(folder), batch(lm, folder, case), {}
    model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: seen.update(layer0=output))
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: seen.update(hidden=output))
    output = model(**inputs)
    for name in "layer0", "hidden":
        assert_close(seen[name][0], unpadded(lm, case, name), atol=5e-5)

    index = inputs["target_index"]
    assert len(output.logits) == len(index) < inputs["labels"].numel()
    chosen = output.logits.log_softmax(-1).gather(1, inputs["labels"][0, index, None])[:, 0]
    assert_close(chosen, unpadded(lm, case, "target_logprob")[index], atol=1e-4)
    assert_close(output.correct / len(index), lm[f"{case}.accuracy"], atol=1e-6)

    starts = torch.tensor([0, *inputs["segments"].ends])
    utterance, position = lm[f"{case}.logits_at"].T
    assert_close(model.llm_decoder(seen["hidden"][0, starts[utterance] + position]), lm[f"{case}.logits"], atol=1e-4)


@cases
@pytest.mark.parametrize(("name", "smoothing"), [("lsm0", 0.0), ("lsm01", 0.1)])
def test_losses(lm, folder, case, name, smoothing):
    model, inputs = load_model(folder, smoothing), batch(lm, folder, case)
    assert_close(model(**inputs).loss, lm[f"{case}.loss_{name}_per_token"], rtol=1e-5)
    per_utterance = model(**inputs, num_items_in_batch=len(inputs["segments"].lengths)).loss
    assert_close(per_utterance, lm[f"{case}.loss_{name}_per_utt"], rtol=1e-5)


def test_gradients(lm, facts, folder):
    model = load_model(folder)
    model(**batch(lm, folder, "mixed")).loss.backward()
    gradients = {published_name(name): parameter.grad for name, parameter in model.named_parameters()}
    assert {name: float(grad.norm()) for name, grad in gradients.items()} == pytest.approx(facts["grad_norms"], 1e-4)
    for prefix, rows in ("mixed.grad.", slice(None)), ("mixed.grad_at_rows.", lm["mixed.grad_rows"]):
        keys = [key for key in lm if key.startswith(prefix)]
        assert keys
        for key in keys:
            assert_close(gradients[key.removeprefix(prefix)][rows], lm[key], atol=1e-5)


@pytest.mark.parametrize("swap", [False, True])
def test_five_adamw_steps(lm, facts, folder, swap):
    model, inputs, rule = load_model(folder), batch(lm, folder, "mixed"), facts["adamw"]
    config = OptimizerConfig(
        lr=rule["lr"], betas=tuple(rule["betas"]), eps=rule["eps"], weight_decay=rule["weight_decay"]
    )
    optimizer = build_optimizer(config, model, torch.device("cpu"), swap)
    assert optimizer.defaults["fused"]
    for step in range(rule["steps"]):
        loss = model(**inputs).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), rule["clip_norm"])
        assert_close(loss, lm["adamw.losses"][step], atol=1e-4)
        assert_close(norm, lm["adamw.grad_norms"][step], atol=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    (key,) = (key for key in lm if key.startswith("adamw.final."))
    assert_close(to_published(model.state_dict())[key.removeprefix("adamw.final.")], lm[key], atol=1e-4)


def test_keys_and_shapes_at_the_real_size(golden, tmp_path):
    from benchmarks.train_step_work import Sizes, describe_model

    folder = describe_model(Sizes(), tmp_path / "model")
    (folder.root / "cosyvoice3.yaml").write_bytes((golden / "real-config.yaml").read_bytes())
    model = empty_model(folder)
    shapes = {key: list(tensor.shape) for key, tensor in to_published(model.state_dict()).items()}
    assert shapes == json.loads((golden / "real-shapes.json").read_text())["llm.pt"]
    assert model.num_parameters() == 506_148_480


def test_the_shipped_tags_are_the_formats(golden):
    from tunebook.models.cosyvoice3.modeling.tokenizer import added_tokens

    assert added_tokens() == json.loads((golden / "special_tokens.json").read_text())["additional_special_tokens"]
