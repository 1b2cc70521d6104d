import numpy as np
import onnx.parser
import pytest
import torch

from tunebook.audio.features import kaldi_fbank
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER, SPEECH_TOKENIZER
from tunebook.models.cosyvoice3.modeling import frontend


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


SEGMENT_POOLING = """
<ir_version: 8, opset_import: ["" : 14]>
pooling (float[1, frames, 80] fbank) => (float[1, 80, segments] means) {
    bins = Transpose <perm = [0, 2, 1]> (fbank)
    power = Mul (bins, bins)
    means = AveragePool <ceil_mode = 1, count_include_pad = 1, kernel_shape = [100], strides = [100], pads = [0, 0]>
        (power)
}
"""


@pytest.mark.parametrize("frames", [37, 100, 101, 173, 200, 599])
def test_a_short_last_segment_is_pooled_as_in_cosyvoice(model, frames):
    """CAM++ pools so, and CosyVoice's onnxruntime 1.18 divides the sum of every segment by 100."""
    onnx.save(onnx.parser.parse_model(SEGMENT_POOLING), model.root / SPEAKER_ENCODER)
    wave = torch.randn(240 + 160 * frames, generator=torch.Generator().manual_seed(0))
    fbank = kaldi_fbank(wave).numpy()
    sums = np.add.reduceat((fbank - fbank.mean(0)) ** 2, range(0, frames, 100))
    np.testing.assert_allclose(frontend.Frontend(model).speaker_vector(wave), sums.T.ravel() / 100, 1e-4, 1e-6)
