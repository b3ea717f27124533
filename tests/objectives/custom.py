"""Objectives with float targets, and with a loss that spans the step. Ranks import them by name."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from pretrain import Example, Objective, Targets
from pretrain.objectives.head import Head, per_sequence

SCALE, BAG = 5.0, 12


def in_batch_loss(pairs, first_tokens):
    """Each query must pick its own document. Other pairs that start with the same token are not negatives."""
    queries, documents = functional.normalize(pairs, dim=-1).unbind(1)
    is_duplicate = (first_tokens[:, None] == first_tokens) & ~torch.eye(len(pairs), dtype=torch.bool)
    scores = (SCALE * queries @ documents.T).masked_fill(is_duplicate, -torch.inf)
    return functional.cross_entropy(scores, torch.arange(len(pairs)), reduction="sum")


class PairHead(Head):
    def predict(self, model, batch):
        """Runs the two segments of each example as separate sequences."""
        lengths = torch.tensor(
            [(a, n - a) for a, n in zip(batch.first_segments, batch.boundaries.lengths, strict=True)]
        )
        lengths = lengths.flatten()
        offsets = functional.pad(lengths.cumsum(0), (1, 0))
        separate = replace(
            batch,
            segment_ids=torch.zeros_like(batch.segment_ids),
            position_ids=torch.arange(len(batch.input_ids)) - offsets[:-1].repeat_interleave(lengths),
            boundaries=replace(batch.boundaries, lengths=tuple(lengths.tolist()), offsets=offsets.int()),
        )
        output = model(separate, batch.targets["mlm"].positions)
        pairs = output.first_states().unflatten(0, (-1, 2))
        return {"mlm": output.logits.squeeze(0), "pairs": per_sequence(pairs, batch, "pairs")}


class Contrastive(Objective):
    """The halves of a text are a query and its document. Masked LM is an ordinary term beside that."""

    head_class = PairHead
    terms = ("pairs", "mlm")
    step_terms = ("pairs",)

    def corrupt(self, text, rng):
        input_ids, masked = self.mask(text, rng)
        return Example(input_ids, {"pairs": Targets([0], text.ids[1:2]), "mlm": masked}, len(input_ids) // 2)

    def filler(self):
        return replace(super().filler(), second_segment=1)

    def summed_loss(self, term, logits, labels):
        return in_batch_loss(logits, labels) if term == "pairs" else super().summed_loss(term, logits, labels)


class BagOfWords(Objective):
    """Predicts which of the first tokens of the vocabulary occur in the text."""

    terms = ("bag",)

    def corrupt(self, text, rng):
        bag = np.isin(np.arange(BAG), text.ids).astype(np.float32) * 0.75
        return Example(text.ids, {"bag": Targets([0], bag[None])})

    def summed_loss(self, term, logits, labels):
        return functional.binary_cross_entropy_with_logits(logits[:, :BAG], labels, reduction="sum")
