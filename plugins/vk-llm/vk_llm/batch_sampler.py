"""The module that chooses the next token of many sequences, each with its own settings."""

import torch

from vk_llm.slot_sampling import BIASES, COUNTS, MASKS, mask_words, padded_width
from vk_llm.torch_op import sample_batch


class BatchSampler(torch.nn.Module):
    """Each sequence has a slot: its row in every buffer. `slot_sampling` makes the settings and reads the results."""

    tokens: torch.Tensor  # the token last kept for each slot
    counts: torch.Tensor
    biases: torch.Tensor
    masks: torch.Tensor  # token t is allowed if bit t % 32 of word t // 32 is set

    def __init__(self, vocabulary: int, slots: int) -> None:
        super().__init__()
        self.register_buffer("tokens", torch.zeros(slots, dtype=torch.int64))
        self.register_buffer(COUNTS, torch.zeros(slots, padded_width(vocabulary), dtype=torch.int16))
        self.register_buffer(BIASES, torch.zeros(slots, padded_width(vocabulary), dtype=torch.float32))
        self.register_buffer(MASKS, torch.zeros(slots, mask_words(vocabulary), dtype=torch.int32))

    def forward(self, logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
        """logits [batch, vocabulary] and settings [batch, SETTINGS_WORDS] give int32 [batch, RESULT_WORDS].

        Rows that are not ignored must have different slots.
        """
        buffers = self.tokens, self.counts, self.biases, self.masks
        results, *updated = sample_batch(logits, settings, *buffers)
        # Only the host changes the biases and masks, but a buffer that is never assigned would become a constant.
        for buffer, value in zip(buffers, updated, strict=True):
            buffer.copy_(value)
        return results
