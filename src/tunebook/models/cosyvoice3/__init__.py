"""CosyVoice3, a text-to-speech model."""

from typing import TYPE_CHECKING

from tunebook.lazy import lazy_exports

if TYPE_CHECKING:  # for editors and mypy
    from tunebook.models.cosyvoice3.checks import check_inputs as check_inputs
    from tunebook.models.cosyvoice3.checks import sketch_run as sketch_run
    from tunebook.models.cosyvoice3.config.presets import PRESETS as PRESETS
    from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config as CosyVoice3Config
    from tunebook.models.cosyvoice3.data.dataset import load_data as load_data
    from tunebook.models.cosyvoice3.evaluation.callback import Judge as Judge
    from tunebook.models.cosyvoice3.export.voices import save_voices as save_voices
    from tunebook.models.cosyvoice3.export.writer import export_checkpoint as export_checkpoint
    from tunebook.models.cosyvoice3.importers import import_config as import_config
    from tunebook.models.cosyvoice3.inference.sampling import Sampling as Sampling
    from tunebook.models.cosyvoice3.inference.synthesizer import Speech as Speech
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer as Synthesizer
    from tunebook.models.cosyvoice3.inference.voices import Voice as Voice
    from tunebook.models.cosyvoice3.inference.voices import write_voices as write_voices
    from tunebook.models.cosyvoice3.locate import open_folder as open_folder
    from tunebook.models.cosyvoice3.modeling.loading import load_flow as load_flow
    from tunebook.models.cosyvoice3.modeling.loading import load_model as load_model
    from tunebook.models.cosyvoice3.modeling.parallelize import adapt_model as adapt_model
    from tunebook.models.cosyvoice3.preference.grpo_data import load_texts as load_texts
    from tunebook.models.cosyvoice3.preference.reference import with_reference as with_reference
    from tunebook.models.cosyvoice3.preference.rewards import Reading as Reading
    from tunebook.models.cosyvoice3.preference.rewards import intelligibility as intelligibility
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "PRESETS": "config.presets",
            "CosyVoice3Config": "config.presets",
            "import_config": "importers",
            "check_inputs": "checks",
            "sketch_run": "checks",
            "open_folder": "locate",
            "load_data": "data.dataset",
            "load_model": "modeling.loading",
            "load_flow": "modeling.loading",
            "adapt_model": "modeling.parallelize",
            "with_reference": "preference.reference",
            "load_texts": "preference.grpo_data",
            "Reading": "preference.rewards",
            "intelligibility": "preference.rewards",
            "save_voices": "export.voices",
            "Judge": "evaluation.callback",
            "export_checkpoint": "export.writer",
            "Synthesizer": "inference.synthesizer",
            "Speech": "inference.synthesizer",
            "Voice": "inference.voices",
            "write_voices": "inference.voices",
            "Sampling": "inference.sampling",
        },
    )
