"""The untouched model's results on a few short sequences, which packing and the optimized modules must reproduce."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from pretrain.errors import UserError, brief
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.building import FIX_CONFIG, max_positions
from pretrain.models.comparison import all_close
from pretrain.models.subclasses import stock_class
from pretrain.tokenization.tokenizer import Vocabulary

_LOGITS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-3
_PER_TOKEN = ("logits", "prediction", "start", "end", "last_hidden_state")


class StockReference:
    """Create it before the model is changed in any way. The model must be in eval mode."""

    def __init__(self, stock: transformers.PreTrainedModel, vocabulary: Vocabulary, **arguments: Any) -> None:
        examples = short_examples(stock, vocabulary)
        self._batch = PackedBatch.of(examples, terms=())
        self._is_per_sequence = stock_class(stock).__name__.endswith("ForSequenceClassification")
        # The first vector is a norm or a bias near the input. Its gradient is cheap, and passes through the layers.
        self._parameter = min(stock.base_model.parameters(), key=lambda p: (not p.requires_grad, p.dim()))
        try:
            outputs = [stock(**_as_inputs(example), **arguments) for example in examples]
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"The model does not run: {brief(error)}", FIX_CONFIG) from error
        self._logits = {}
        for name in [name for name in outputs[0] if name.endswith("logits")] or ["last_hidden_state"]:
            is_per_token = name.startswith(_PER_TOKEN) and not self._is_per_sequence
            self._logits[name] = torch.cat([(o[name][0, -1] if is_per_token else o[name]).flatten() for o in outputs])
        if any(logits.isnan().any() for logits in self._logits.values()):
            problem = "The model's outputs are NaN, so its weights are damaged or its training has diverged."
            raise UserError(problem, "Name another model, such as an earlier checkpoint.")
        self._gradients = self._backward(list(self._logits.values()))

    def find_difference(self, packed_model: Callable[..., Any]) -> str | None:
        """Gradients are compared too, unless they are disabled."""
        last_tokens = (self._batch.decoder or self._batch).boundaries.offsets[1:].long() - 1
        try:
            output = packed_model(self._batch, None if self._is_per_sequence else last_tokens)
            logits = [output[name].flatten() for name in self._logits]
            if not all_close(logits, self._logits.values(), _LOGITS_TOLERANCE):
                return "the logits differ from the stock model's"
            if (found := self._backward(logits)) and not all_close(found, self._gradients, _GRADIENT_TOLERANCE):
                return "the gradients differ from the stock model's"
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError, AttributeError) as error:
            return brief(error)
        return None

    def _backward(self, logits: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        values = torch.cat(logits)
        # With equal weights, the squares of a layer norm's output would have a constant sum, and no gradient.
        loss = (values * torch.linspace(0, 2, len(values))).square().sum()
        if not (loss.requires_grad and self._parameter.requires_grad):
            return ()
        return torch.autograd.grad(loss, self._parameter, materialize_grads=True)


def short_examples(stock: transformers.PreTrainedModel, vocabulary: Vocabulary) -> list[Example]:
    config, rng = stock.config, np.random.default_rng(0)
    ordinary = np.flatnonzero(~vocabulary.is_special[: getattr(config, "decoder_vocab_size", None)])
    examples = [
        Example(rng.choice(ordinary, n), decoder_ids=rng.choice(ordinary, m) if config.is_encoder_decoder else None)
        for n, m in ((min(9, max_positions(stock) or 9), 2), (3, 4), (2, 1))
    ]
    if getattr(config, "token_dropout", False) and vocabulary.mask_id is not None:
        examples[0].input_ids[1] = vocabulary.mask_id  # ESM scales a row by the fraction of it that is masked
    return examples


def _as_inputs(example: Example) -> dict[str, torch.Tensor]:
    sides = {"input_ids": example.input_ids, "decoder_input_ids": example.decoder_ids}
    return {name: torch.from_numpy(ids)[None] for name, ids in sides.items() if ids is not None}
