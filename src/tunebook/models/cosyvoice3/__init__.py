"""CosyVoice3, a text-to-speech model."""

from tunebook.lazy import lazy_exports

__getattr__ = lazy_exports(
    __name__,
    {
        "PRESETS": "config_registry",
        "import_config": "importing",
        "check_inputs": "checks",
        "sketch_run": "checks",
        "open_folder": "folder",
        "load_data": "data",
        "load_model": "loading",
        "load_flow": "flow_loading",
        "adapt_model": "parallelize",
        "with_reference": "preference_reference",
        "save_voices": "export_voices",
        "Judge": "evaluation_judge",
        "export_checkpoint": "export",
        "Synthesizer": "synthesis",
        "Speech": "synthesis",
        "Voice": "voices",
        "write_voices": "voices",
        "Sampling": "sampling",
    },
)
