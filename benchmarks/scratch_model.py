"""A small, untrained model folder whose speech and text tokenizers are fitted to a few recordings."""

import json
import shutil
from pathlib import Path

import onnx
import onnx.parser
import tokenizers
import torch

from tunebook.audio import decode
from tunebook.audio.clip import Clip
from tunebook.audio.features import WHISPER_RATE, resample, whisper_log_mel
from tunebook.models.cosyvoice3 import constants as files
from tunebook.models.cosyvoice3.demo import demo_model, write_random_weights
from tunebook.models.cosyvoice3.flow_loading import write_random_flow

FRAMES_PER_TOKEN = 4
BACKBONE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}

# K-means gives a steady sound the same code twice in a row, which the published tau_r of 0.1 would forbid.
SETTINGS = """\
llm:
    speech_token_size: {codes}
    sampling: {{top_p: 0.8, top_k: 25, win_size: 10, tau_r: 1.0}}
flow:
    spk_embed_dim: 192
    vocab_size: {codes}
    pre_lookahead_layer: {{channels: 128, pre_lookahead_len: 3}}
    decoder:
        cfm_params:
            content: {{sigma_min: 1e-06, training_cfg_rate: 0.2, inference_cfg_rate: 0.7}}
        estimator: {{dim: 192, depth: 2, heads: 3, dim_head: 64, ff_mult: 2, static_chunk_size: 50}}
"""

# The nearest centroid c to x is the one with the largest x . c - |c|^2 / 2, and that is a convolution.
SPEECH_TOKENIZER = """
<ir_version: 8, opset_import: ["" : 17]>
tokenizer (float[1, 128, T] feats, int32[1] feats_length) => (int32[1, K] indices) {
    closeness = Conv <strides = [4]> (feats, weight, bias)
    nearest = ArgMax <axis = 1, keepdims = 0> (closeness)
    indices = Cast <to = 6> (nearest)
}"""


def write_scratch_model(root: Path, clips: list[Clip], codes: int) -> int:
    """Write a new model with no vocoder. Return the number of 40 ms spans that its codes were fitted to."""
    (root / files.BACKBONE).mkdir(parents=True, exist_ok=True)
    (root / files.SETTINGS).write_text(SETTINGS.format(codes=codes))
    shutil.copyfile(demo_model() / files.SPEAKER_ENCODER, root / files.SPEAKER_ENCODER)
    write_backbone(root / files.BACKBONE, [clip.text for clip in clips])

    points = torch.cat([token_spans(clip) for clip in clips])
    centroids = k_means(points.flatten(1), codes)
    graph = onnx.parser.parse_model(SPEECH_TOKENIZER)
    values = {"weight": centroids.view(codes, *points.shape[1:]), "bias": -centroids.square().sum(1) / 2}
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(value.numpy(), name) for name, value in values.items())
    onnx.save(graph, root / files.SPEECH_TOKENIZER)

    write_random_weights(root)
    write_random_flow(root)
    return len(points)


def token_spans(clip: Clip) -> torch.Tensor:
    """Cut a clip's mel into the spans of its tokens, as [tokens, bins, frames of one token]."""
    assert clip.audio
    audio = decode.load(clip.audio)
    mel = whisper_log_mel(resample(torch.from_numpy(audio.samples.mean(0)), audio.rate, WHISPER_RATE))
    return mel.unfold(1, FRAMES_PER_TOKEN, FRAMES_PER_TOKEN).transpose(0, 1)


def k_means(points: torch.Tensor, count: int, rounds: int = 8) -> torch.Tensor:
    """Run Lloyd's method from points that lie far apart, so that silence does not take a share of the codes."""
    chosen, distances = [0], torch.full([len(points)], torch.inf)
    squares = points.square().sum(1)
    while len(chosen) < count:
        distances = distances.minimum(squares - 2 * points @ points[chosen[-1]] + squares[chosen[-1]])
        chosen.append(int(distances.argmax()))
    centroids = points[chosen]
    for _ in range(rounds):
        nearest = torch.cdist(points, centroids).argmin(1)
        centroids.scatter_reduce_(0, nearest[:, None].expand_as(points), points, "mean", include_self=False)
    return centroids


def write_backbone(folder: Path, texts: list[str]) -> None:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([*texts, "You are a helpful assistant."], min_frequency=1, show_progress=False)
    tokenizer.save_model(str(folder))
    size = tokenizer.get_vocab_size()
    markers = enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], size)
    added = {str(number): {"content": marker, "special": True} for number, marker in markers}
    sizes = {"vocab_size": size + 300, "num_key_value_heads": 2, **BACKBONE}  # with rows for the added tokens
    for name, values in {
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added},
        "config.json": {"model_type": "qwen2", "tie_word_embeddings": True, **sizes},
    }.items():
        (folder / name).write_text(json.dumps(values, indent=2))
