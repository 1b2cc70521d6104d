"""What the commands that speak for a listener share: the flags that choose a model and a voice, and loading those."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from tunebook.config.base import Settings
from tunebook.config.sections import DeviceName, ModelSource, TrainingConfig
from tunebook.device.runtime import import_torch, set_up_device
from tunebook.models.cosyvoice3.config.sampling import SamplingFlags
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS, FlowSteps, Precision, synthesis_precision
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.inference.segmentation import PARAGRAPH_PAUSE
from tunebook.models.cosyvoice3.locate import check_local_folder, open_folder
from tunebook.utils.console import log_info

if TYPE_CHECKING:  # they import torch, which --help and mistakes in the flags need not wait for
    from tunebook.models.cosyvoice3.inference.prompter import Prompter
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
    from tunebook.models.cosyvoice3.inference.voices import Voice


@dataclass(frozen=True, kw_only=True)
class SpeakingSettings(Settings):
    """The model, the voice and the manner of speaking."""

    voice: str | None = None
    """The name of a voice stored in the model or the adapter. If there is only one, you can leave it out."""
    reference: bool = False
    """Give the LM a trained voice's stored clip as its prompt. By default only the flow gets that clip."""
    prompt_audio: str | None = None
    """A clip of up to 30 s, whose voice is copied."""
    prompt_text: str | None = None
    """The transcript of that clip. With it, the manner of speaking is copied too."""
    instruct: str | None = None
    """An instruction on how to speak, such as "Speak slowly." It is added after the voice's own instruction. If it ends
    in <|endofprompt|>, it replaces that one."""
    language: str | None = None
    """The language to read numbers in, such as de or pt-BR, or digits to leave them as typed. By default the
    voice's, unless a text is clearly in another."""
    adapter: tuple[str, ...] = ()
    """The adapter/ folder of a LoRA run, or two: the LM's and the flow's. --model.path is then by default the adapter's
    base model."""
    seed: Annotated[int, Field(ge=0, le=2**63)] = 0
    """The random seed. The same seed gives the same speech."""
    clean: bool = True
    """In a text of several lines, pause after each heading and paragraph."""
    pause: Annotated[float, Field(ge=0, le=10)] = PARAGRAPH_PAUSE
    """The seconds of silence between paragraphs, at speed 1."""
    flow_steps: FlowSteps = FLOW_STEPS
    """The number of steps in which the flow makes a mel spectrogram. Its time is proportional to them."""
    precision: Precision = "auto"
    """The precision of the matmuls in the LM and the flow. auto is bf16 on an accelerator that supports it, and fp32
    elsewhere. int8 is for CPUs."""
    device: DeviceName = "auto"
    """The kind of device. auto takes the first available of npu, cuda and cpu."""
    model: ModelSource = ModelSource()
    sampling: SamplingFlags = SamplingFlags()

    def problems(self) -> list[str]:
        if self.prompt_audio is None:
            found = self.without_effect("", "prompt_text", reason="without --prompt-audio")
        else:
            found = self.without_effect("", "voice", "reference", reason="with --prompt-audio")
        if self.instruct:
            found += self.without_effect("", "prompt_text", "reference", reason="with --instruct: the LM hears no clip")
        if not self.clean:
            found += self.without_effect("", "pause", reason="with --no-clean")
        return found


def load(settings: SpeakingSettings) -> "Synthesizer":
    """Open the model, with the `--sampling.*` flags as its `sampling`."""
    check_local_folder(settings.model.path or PUBLISHED_MODEL)
    import_torch()  # first, as it explains a torch_npu that does not load
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
    from tunebook.models.cosyvoice3.inference.voices import read_prompt

    device = set_up_device(TrainingConfig(device=settings.device), "--device")
    precision = synthesis_precision(settings.precision, device)
    if settings.prompt_audio is not None:
        read_prompt(settings.prompt_audio)  # before a download
    synthesizer = Synthesizer.load(
        _model_path(settings),
        settings.adapter,
        settings.device,
        precision=precision,
        flow_steps=settings.flow_steps,
        language=settings.language,
    )
    synthesizer.sampling = settings.sampling.applied_to(synthesizer.sampling)
    return synthesizer


def load_prompter(settings: SpeakingSettings) -> tuple["Prompter", "Voice | None"]:
    """Open only what reads a text. No weights are downloaded, unless a voice or an adapter may bring its language."""
    if settings.voice or settings.adapter:
        synthesizer = load(settings)
        return synthesizer.prompter, synthesizer.voice(settings.voice) if settings.voice else None
    import_torch()
    from tunebook.models.cosyvoice3.inference.prompter import Prompter

    return Prompter(open_folder(_model_path(settings), "inspect"), settings.language), None


def choose_voice(settings: SpeakingSettings, synthesizer: "Synthesizer") -> "Voice":
    if settings.prompt_audio is not None:
        return synthesizer.clone(settings.prompt_audio, settings.prompt_text or "")
    voice = synthesizer.voice(settings.voice, settings.reference)
    if not synthesizer.voices:
        log_info("This model stores no voice, so the speaker is arbitrary; --prompt-audio CLIP chooses one.")
    return voice


def _model_path(settings: SpeakingSettings) -> str:
    from tunebook.models.cosyvoice3.inference.adapters import Adapter, base_of

    adapters = [Adapter.open(path) for path in settings.adapter]
    return settings.model.path or (base_of(adapters) if adapters else PUBLISHED_MODEL)
