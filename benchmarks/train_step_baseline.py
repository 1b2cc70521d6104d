"""CosyVoice's training step, from stock parts. It uses none of our model or training code."""

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from train_step_jobs import LEARNING_RATE, LORA_ALPHA, LORA_RANK, LORA_TARGETS, MAX_GRAD_NORM, Clock, Job, seed_adapters
from train_step_work import IGNORE, SPEECH_VOCABULARY, Batch
from transformers import Qwen2Config, Qwen2ForCausalLM


class PublishedLM(nn.Module):
    def __init__(self, config: Qwen2Config) -> None:
        super().__init__()
        self.llm = nn.ModuleDict({"model": Qwen2ForCausalLM(config)})  # which gives the keys of llm.pt
        self.speech_embedding = nn.Embedding(SPEECH_VOCABULARY, config.hidden_size)
        self.llm_decoder = nn.Linear(config.hidden_size, SPEECH_VOCABULARY, bias=False)

    def forward(
        self, input_ids: torch.Tensor, is_speech: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Compute the summed loss, and count the right guesses."""
        qwen = self.llm["model"]
        text = qwen.get_input_embeddings()(input_ids.masked_fill(is_speech, 0))
        inputs = torch.where(is_speech[..., None], self.speech_embedding(input_ids.masked_fill(~is_speech, 0)), text)
        hidden = qwen(inputs_embeds=inputs, attention_mask=mask, output_hidden_states=True).hidden_states[-1]
        logits, labels = self.llm_decoder(hidden).flatten(0, 1), labels.flatten()
        ignored = (labels == IGNORE)[:, None]
        wanted = torch.zeros_like(logits).scatter_(1, labels.clamp(min=0)[:, None], 1)
        divergence = nn.functional.kl_div(logits.log_softmax(1), wanted, reduction="none")
        return divergence.masked_fill(ignored, 0).sum(), (logits.argmax(1) == labels).sum()


def load(job: Job) -> PublishedLM:
    with init_empty_weights(include_buffers=False):
        model = PublishedLM(Qwen2Config.from_pretrained(job.model / "CosyVoice-BlankEN", dtype="float32"))
    model.load_state_dict(torch.load(job.model / "llm.pt", weights_only=True), assign=True)
    qwen = model.llm["model"]
    qwen.lm_head.weight = qwen.get_input_embeddings().weight
    if job.lora:
        import peft

        settings = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=list(LORA_TARGETS))
        model.requires_grad_(False)
        model.llm["model"] = peft.get_peft_model(qwen, settings)
        seed_adapters(model)
    return model.to(job.device).train()


def padded(batch: Batch) -> dict[str, torch.Tensor]:
    samples = [{name: torch.from_numpy(array) for name, array in item.arrays().items()} for item in batch]
    columns = {
        name: pad_sequence([sample[name] for sample in samples], batch_first=True, padding_value=filler)
        for name, filler in {"input_ids": 0, "is_speech": 0, "labels": IGNORE}.items()
    }
    lengths = torch.tensor([len(item) for item in batch])
    return columns | {"mask": torch.arange(int(lengths.max())) < lengths[:, None]}


def train(job: Job, clock: Clock) -> None:
    model = load(job)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE)
    batches = [padded(batch) for batch in (*job.warm_up, *job.batches)]  # its loader costs it nothing
    losses, norms = [], []
    clock.start()
    for first in range(0, len(batches), job.accumulation):
        step = batches[first : first + job.accumulation]
        targets, total = sum(int((batch["labels"] != IGNORE).sum()) for batch in step), 0
        for batch in step:
            with torch.autocast(clock.device.type, torch.bfloat16, enabled=job.precision == "bf16"):
                loss, _ = model(**{name: tensor.to(job.device, non_blocking=True) for name, tensor in batch.items()})
            (loss / targets).backward()
            total += loss.detach() / targets
        losses.append(total)
        norms.append(nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM))
        optimizer.step()
        optimizer.zero_grad()
        clock.end_step()
    clock.outcome.losses, clock.outcome.norms = torch.stack(losses).tolist(), torch.stack(norms).tolist()
