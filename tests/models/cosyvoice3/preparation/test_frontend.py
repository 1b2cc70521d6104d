from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import frontend
from tunebook.models.cosyvoice3.folder import SPEAKER_ENCODER, SPEECH_TOKENIZER


@pytest.mark.parametrize(("kind", "name"), [("cuda", "CUDAExecutionProvider"), ("npu", "CANNExecutionProvider")])
def test_the_provider_follows_the_device_and_local_rank(monkeypatch, capsys, kind, name):
    monkeypatch.setattr(frontend, "best_device", lambda *_: SimpleNamespace(type=kind, index=3))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [name, "CPUExecutionProvider"])
    found, options = frontend.choose_provider()
    assert (found, options["device_id"]) == (name, 3)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert frontend.choose_provider() == frontend.CPU
    assert "install onnxruntime-" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"--data.extract-on is {kind}"):
        frontend.choose_provider(kind)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", [SPEECH_TOKENIZER, SPEAKER_ENCODER])
def test_a_damaged_onnx_file_is_named(make_clips, load, model, name, processes):
    path = model.root / name
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load(make_clips(count=33).root, processes=processes)


def test_a_model_under_the_wrong_name_is_named(model):
    (model.root / SPEECH_TOKENIZER).write_bytes((model.root / SPEAKER_ENCODER).read_bytes())
    with pytest.raises(UserError, match=f"{SPEECH_TOKENIZER} failed"):
        frontend.Frontend(model).speech_tokens(torch.zeros(16000))
