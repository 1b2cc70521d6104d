"""The published recipe's way from stock parts, as an oracle: padded batches, the text head, a dense KL loss."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2Config, Qwen2ForCausalLM


class StockLM(nn.Module):
    """It has the key layout of llm.pt, and loads it strictly."""

    def __init__(self, folder):
        super().__init__()
        weights = torch.load(folder / "llm.pt", weights_only=True)
        config = Qwen2Config.from_pretrained(folder / "CosyVoice-BlankEN")
        self.llm = nn.ModuleDict({"model": Qwen2ForCausalLM(config).float()})
        self.speech_embedding = nn.Embedding(*weights["speech_embedding.weight"].shape)
        self.llm_decoder = nn.Linear(config.hidden_size, self.speech_embedding.num_embeddings, bias=False)
        self.load_state_dict(weights, strict=True)

    def forward(self, clips, smoothing=0.0):
        """The summed loss and the logits at the targets, for (instruct, text, speech) ids in the whole layout."""
        start, end, task = (self.speech_embedding.num_embeddings - 200 + offset for offset in range(3))
        rows, targets = [], []
        for instruct, text, speech in clips:
            words = self.llm.model.get_input_embeddings()(torch.tensor([*instruct, *text]))
            sounds = self.speech_embedding(torch.tensor([start, task, *speech]))
            rows.append(torch.cat([sounds[:1], words, sounds[1:]]))
            targets.append(torch.tensor([-1] * (1 + len(words)) + [*speech, end]))
        mask = pad_sequence([torch.ones(len(row)) for row in rows], batch_first=True)
        output = self.llm.model(
            inputs_embeds=pad_sequence(rows, batch_first=True), attention_mask=mask, output_hidden_states=True
        )
        target = pad_sequence(targets, batch_first=True, padding_value=-1)
        logits = self.llm_decoder(output.hidden_states[-1])[target >= 0]
        wanted = torch.full_like(logits, smoothing / (logits.shape[1] - 1))
        wanted.scatter_(1, target[target >= 0][:, None], 1 - smoothing)
        return nn.functional.kl_div(logits.log_softmax(-1), wanted, reduction="sum"), logits
