"""Small models in the published layout, made by transformers and by hand, with none of our code."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from tunebook.models.deepseek_v3.config import DEMO, FLAVOURS
from tunebook.text.tokenizers import open_tokenizer

TEXT = torch.arange(4, 52).view(2, 24)
MTP = "model.layers.3."
INDEX = "model.safetensors.index.json"


def sizes(**changes):
    return DeepseekV3Config(**FLAVOURS[DEMO] | {"vocab_size": 260, "initializer_range": 0.1} | changes)


def stock_model(**changes):
    """With norms and routing biases that differ from a new model's."""
    torch.manual_seed(0)
    model = DeepseekV3ForCausalLM(sizes(**changes)).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor) / 10)
    return model


def save_published(folder, model):
    """In several files, with a tokenizer and a multi-token layer."""
    model.save_pretrained(folder)
    tensors, width = read_all(folder), model.config.hidden_size
    layer = {key.replace("layers.2.", "layers.3."): x.flip(0) for key, x in tensors.items() if "layers.2." in key}
    layer |= {f"{MTP}{name}.weight": torch.rand(width) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
    layer[f"{MTP}eh_proj.weight"] = torch.randn(width, 2 * width) / 10
    layer[f"{MTP}embed_tokens.weight"] = model.model.embed_tokens.weight.detach().clone()
    layer[f"{MTP}shared_head.head.weight"] = model.lm_head.weight.detach().clone()
    write_all(folder, tensors | layer)
    open_tokenizer("bpe:260", ["some text"]).save(folder)
    return folder


def read_all(folder):
    return {key: x.clone() for file in folder.glob("model*.safetensors") for key, x in load_file(file).items()}


def write_all(folder, tensors, files=3):
    """Keys are dealt round, so a matrix and its scales lie in different files, as some published ones do."""
    for file in folder.glob("model*.safetensors"):
        file.unlink()
    places = {key: f"model-{n % files + 1:05}-of-{files:06}.safetensors" for n, key in enumerate(sorted(tensors))}
    for name in set(places.values()):
        save_file({key: x.contiguous() for key, x in tensors.items() if places[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def change_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


def scaled_by_blocks(values, scales, block):
    """By definition: element (i, j) is multiplied by scale (i // height, j // width)."""
    rows, columns = (torch.arange(size) // side for size, side in zip(values.shape, block, strict=True))
    return values.float() * scales[rows][:, columns]


@torch.no_grad()
def logits(model):
    return model.eval()(TEXT, use_cache=False).logits
