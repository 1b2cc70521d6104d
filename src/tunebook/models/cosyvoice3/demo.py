"""The built-in models and clips. `builtin:small` speaks; `builtin:demo` is the same architecture, untrained."""

import shutil
from pathlib import Path

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import BUILTIN, DEMO, LM_WEIGHTS, SMALL
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.utils.files import atomic, cache_root, locked

_SHIPPED = Path(__file__).parent / "demo_files"
SMALL_FILES = Path(__file__).parent / "small_files"


def builtin_model(name: str) -> Path:
    return demo_model() if name == DEMO else SMALL_FILES / "model"


def data_location(path: str) -> str:
    """Give the folder of the built-in clips that a `--data.path` names, or else that path."""
    return str(SMALL_FILES / "clips" if path == SMALL else demo_clips()) if path in BUILTIN else path


def demo_clips() -> Path:
    return _SHIPPED / "clips"


def demo_model() -> Path:
    """Return the demo model's folder in the cache. On first use, copy its files there and draw its weights."""
    root = cache_root() / "cosyvoice3-demo-model-2"
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with locked(Path(f"{root}.lock")):
            if not (root / LM_WEIGHTS).is_file():
                from tunebook.models.cosyvoice3.flow_loading import write_random_flow  # imports torch

                with atomic(root) as temporary:
                    shutil.copytree(_SHIPPED / "model", temporary, copy_function=shutil.copyfile)
                    write_random_weights(temporary)
                    write_random_flow(temporary)
    except OSError as error:
        raise UserError(
            f"cannot write to {root.parent} ({error.strerror}): set TUNEBOOK_CACHE to another folder"
        ) from error
    return root


def write_random_weights(root: Path) -> None:
    """Write an llm.pt of the sizes that the folder describes, the same in every release."""
    import numpy as np
    import torch

    from tunebook.models.cosyvoice3.modeling.loading import empty_model
    from tunebook.models.cosyvoice3.modeling.state_dict_adapter import to_published

    rng = np.random.RandomState(0)  # numpy promises that this stream never changes
    state = {}
    for name, like in sorted(empty_model(ModelFolder(root, root / LM_WEIGHTS)).state_dict().items()):
        values = rng.uniform(-0.035, 0.035, like.shape) + name.endswith("norm.weight")
        state[name] = torch.from_numpy(values.astype(np.float32))
    with (root / LM_WEIGHTS).open("wb") as file:  # given a path, torch does not say why a write failed
        torch.save(to_published(state), file)
