"""The names of CosyVoice3's models, and of the files in a model folder."""

PUBLISHED_MODEL = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
PINNED_COMMITS = {PUBLISHED_MODEL: "29e01c4e8d000f4bcd70751be16fa94bf3d85a18"}
"""So that a name means the same weights and tokenizers tomorrow."""
BUILTIN = SMALL, DEMO = "builtin:small", "builtin:demo"
"""As `--model.path` or `--data.path`: a model or the clips that ship with the package."""

SETTINGS = "cosyvoice3.yaml"
BACKBONE = "CosyVoice-BlankEN"
LM_WEIGHTS = "llm.pt"
FLOW_WEIGHTS = "flow.pt"
VOCODER_WEIGHTS = "hift.pt"
VOICES = "spk2info.pt"
HUB_CONFIGS = "config.json", "configuration.json"
SPEECH_TOKENIZER = "speech_tokenizer_v3.onnx"
SPEAKER_ENCODER = "campplus.onnx"
TEXT_TOKENIZER = tuple(f"{BACKBONE}/{name}" for name in ("vocab.json", "merges.txt", "tokenizer_config.json"))
TOKENIZER_CONFIG = TEXT_TOKENIZER[-1]
SYNTHESIS_FILES = (FLOW_WEIGHTS, VOCODER_WEIGHTS, f"{BACKBONE}/model.safetensors")
"""The LM trains without these, but CosyVoice cannot open an export that lacks them."""
