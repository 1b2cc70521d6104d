"""DeepSeek-V3: a mixture of experts with latent attention."""

from tunebook.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"PRESETS": "config_registry"})
