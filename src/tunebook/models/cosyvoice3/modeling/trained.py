"""The network that a checkpoint trained, rebuilt on its base."""

from typing import Any

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow_loading import load_flow
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.export import with_trained_weights


def load_trained(checkpoint: Checkpoint, config: CosyVoice3Config, base: ModelFolder) -> Any:
    """The LM or the flow, as the run's `config` says, in fp32 and in eval mode. An adapter is not merged."""
    is_flow = config.model.train_module == "flow"
    model: Any = load_flow(base) if is_flow else load_model(base)
    if model.fingerprint != checkpoint.identity["model weights"]:
        source = base.flow_weights if is_flow else base.weights
        raise UserError(f"{source} is not the model that {checkpoint.path} started from: give it as --model.path")
    return with_trained_weights(model, checkpoint, config.lora, config.lora.also_train).eval()
