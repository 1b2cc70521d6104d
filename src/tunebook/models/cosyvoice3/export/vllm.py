"""The `vllm/` folder: the LM as an ordinary Qwen2 causal LM over the speech vocabulary, in bfloat16."""

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.export.weights import check_close, lm_probe_batch
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.training.pretrained import quietly
from tunebook.training.workarounds import outside_zero3
from tunebook.utils.files import write_json

VLLM = "vllm"
_RENAMED = {"speech_embedding.weight": "model.embed_tokens.weight", "llm_decoder.weight": "lm_head.weight"}
_TEXT_TABLE = "model.embed_tokens.weight"


@torch.no_grad()
def write_vllm(folder: ModelFolder) -> None:
    """Convert the folder's LM, and verify that stock transformers gives the logits of its rounded weights."""
    model, target, backbone = load_model(folder), folder.root / VLLM, folder.root / BACKBONE
    config = {"rope_scaling": None} | read_document(backbone / "config.json")
    config = {key: value for key, value in config.items() if key not in ("bos_token_id", "eos_token_id")}
    config |= {key: "bfloat16" for key in ("torch_dtype", "dtype") if key in config or key == "torch_dtype"}
    config |= {"architectures": ["Qwen2ForCausalLM"], "vocab_size": model.llm_decoder.out_features}
    write_json(target / "config.json", config | {"tie_word_embeddings": False, "use_bias": False})
    generation = read_document(file) if (file := backbone / "generation_config.json").is_file() else {}
    generation.pop("eos_token_id", None)  # a text id, at which vLLM would stop in the middle of speech
    write_json(target / "generation_config.json", generation)

    served = {_RENAMED.get(name, name): tensor for name, tensor in model.state_dict().items() if name != _TEXT_TABLE}
    for tensor in served.values():
        tensor.copy_(tensor.bfloat16())
    try:
        save_file({name: t.bfloat16() for name, t in served.items()}, target / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"cannot write {VLLM}/model.safetensors: {first_line(error)}") from error

    inputs = lm_probe_batch(model.config)
    expected, is_speech, ids = model.eval()(**inputs).logits, inputs["is_speech"], inputs["input_ids"]
    text = model.embed(ids, is_speech)
    del model, served
    with quietly(), outside_zero3():
        stock = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    # As when it is served: text comes as embeddings from llm.pt, and speech from its own table.
    embedded = torch.where(is_speech[..., None], stock.get_input_embeddings()(ids * is_speech), text)
    check_close(stock(inputs_embeds=embedded).logits[0, inputs["target_index"]], expected, f"the logits of {VLLM}/")
