"""The network that a checkpoint trained, rebuilt on its base."""

from typing import Any

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config_registry import CosyVoice3Config
from tunebook.models.cosyvoice3.flow_loading import load_flow
from tunebook.models.cosyvoice3.folder import FLOW_WEIGHTS, ModelFolder
from tunebook.models.cosyvoice3.loading import load_model
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.lora import add_lora, trained_parameters


def load_trained(checkpoint: Checkpoint, config: CosyVoice3Config, base: ModelFolder) -> Any:
    """The LM or the flow, as the run's `config` says, in fp32 and in eval mode. An adapter is not merged."""
    is_flow = config.model.train_module == "flow"
    model: Any = load_flow(base) if is_flow else load_model(base)
    if model.fingerprint != checkpoint.identity["model weights"]:
        source = base.root / FLOW_WEIGHTS if is_flow else base.weights
        raise UserError(f"{source} is not the model that {checkpoint.path} started from: give it as --model.path")
    model = add_lora(model, config.lora, config.lora.also_train)
    parameters, weights = trained_parameters(model), checkpoint.weights()
    if {name: p.shape for name, p in parameters.items()} != {name: w.shape for name, w in weights.items()}:
        raise UserError(f"the weights in {checkpoint.path} do not fit the settings beside them")
    for name, parameter in parameters.items():
        parameter.data = weights[name]
    return model.eval()
