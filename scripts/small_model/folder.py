"""The settings, text tokenizer and first weights of the model's folder."""

import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
from transformers import Qwen2Tokenizer

from scripts.small_model.phones import VOCABULARY
from tunebook.models.cosyvoice3 import constants as files
from tunebook.models.cosyvoice3.demo import write_random_weights
from tunebook.models.cosyvoice3.flow_loading import write_random_flow
from tunebook.models.cosyvoice3.modeling.sequence import DEFAULT_INSTRUCT
from tunebook.models.cosyvoice3.modeling.tokenizer import added_tokens

SPEAKER_SIZE = 192
TEXT_TOKENS = 768
BACKBONE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "num_attention_heads": 4}
_MARKERS = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_GAINS = {"embed_tokens": 10, "speech_embedding": 10, "llm_decoder": 3}
_GAINS |= {f"{name}_proj": 3 for name in ("q", "k", "v", "gate", "up")}
"""The usual first weights suit a wider model. Here the layers' outputs would soon drown the embeddings."""

SETTINGS = """\
llm: !new:cosyvoice.llm.llm.CosyVoice3LM
    llm_input_size: {width}
    llm_output_size: {width}
    speech_token_size: {vocabulary}
    mix_ratio: [5, 15]
    sampling: !name:cosyvoice.utils.common.ras_sampling
        top_p: 0.8
        top_k: 25
        win_size: 10
        # A phone repeats its token for as long as it lasts, which the published 0.1 would forbid.
        tau_r: 1.0
flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithDiT
    input_size: 80
    output_size: 80
    spk_embed_dim: {speaker_size}
    vocab_size: {vocabulary}
    token_mel_ratio: 2
    pre_lookahead_len: 3
    pre_lookahead_layer: !new:cosyvoice.transformer.upsample_encoder.PreLookaheadLayer
        in_channels: 80
        channels: 256
        pre_lookahead_len: 3
    decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
        in_channels: 240
        cfm_params: !new:omegaconf.DictConfig
            content:
                sigma_min: 1e-06
                solver: 'euler'
                t_scheduler: 'cosine'
                training_cfg_rate: 0.1
                inference_cfg_rate: 0.7
        estimator: !new:cosyvoice.flow.DiT.dit.DiT
            dim: 192
            depth: 3
            heads: 2
            dim_head: 48
            ff_mult: 3
            mel_dim: 80
            mu_dim: 80
            spk_dim: 80
            static_chunk_size: 50
"""


def write_untrained(root: Path, texts: Sequence[str]) -> None:
    """Write all but the two ONNX models."""
    (folder := root / files.BACKBONE).mkdir(parents=True, exist_ok=True)
    settings = SETTINGS.format(width=BACKBONE["hidden_size"], vocabulary=VOCABULARY, speaker_size=SPEAKER_SIZE)
    (root / files.SETTINGS).write_text(settings)

    # Few merges: pieces of words are learnt sooner than whole ones, and let the model try a word that is new to it.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=TEXT_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*texts, *[DEFAULT_INSTRUCT] * (len(texts) // 10)], trainer)
    tokenizer.model.save(str(folder))

    added = {str(number): {"content": marker, "special": True} for number, marker in enumerate(_MARKERS, TEXT_TOKENS)}
    sizes = {"vocab_size": TEXT_TOKENS + len({*_MARKERS, *added_tokens()}), **BACKBONE}
    sizes["num_key_value_heads"] = BACKBONE["num_attention_heads"]
    for name, values in {
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added},
        "config.json": {"model_type": "qwen2", "tie_word_embeddings": True, "rope_theta": 10_000, **sizes},
    }.items():
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    write_random_flow(root)
    write_random_weights(root)
    state = torch.load(root / files.LM_WEIGHTS)
    for name, tensor in state.items():
        tensor *= _GAINS.get(name.split(".")[-2], 1)
    torch.save(state, root / files.LM_WEIGHTS)
