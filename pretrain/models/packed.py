"""Running a stock model on a packed row, with its heads on the labelled positions only."""

import inspect
import logging
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers

from pretrain.errors import UserError, brief
from pretrain.models.attention.kernels import IMPLEMENTATION, KERNELS
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.building import first_position
from pretrain.models.exporting import EXTRA
from pretrain.models.optimized.dropout import replace_dropout
from pretrain.models.optimized.last_layer import WantedRows, thin_last_layer
from pretrain.models.optimized.linear import replace_linears
from pretrain.models.optimized.rotary import replace_rotation
from pretrain.tokenization.tokenizer import Vocabulary

_CPU = torch.device("cpu")

log = logging.getLogger(__name__)


class PackedModel(torch.nn.Module):
    """Hooks hand the model's own heads just the hidden states that have labels, so no family needs code here."""

    def __init__(
        self, stock: transformers.PreTrainedModel, vocabulary: Vocabulary, kernel: str, device: torch.device = _CPU
    ) -> None:
        super().__init__()
        self.stock = stock
        self.kernel, self.device = kernel, device
        self._first_position = first_position(stock)
        self._pad_id = vocabulary.pad_id
        accepted = inspect.signature(stock.forward).parameters
        self._has_segments = "token_type_ids" in accepted and getattr(stock.config, "type_vocab_size", 0) > 1
        self._constants = {"return_dict": True} | ({"use_cache": False} if "use_cache" in accepted else {})
        self.is_packed = False
        self.thins_last_layer = thin_last_layer(stock)
        replace_dropout(stock)
        replace_rotation(stock)
        replace_linears(stock, device)
        # A packed row has no padding, and GPT-2's search for some would wait for the device in every pass.
        vars(stock.base_model)["warn_if_padding_and_no_attention_mask"] = _do_nothing
        if stock.device.type == "meta":
            self._assume_path()
        else:
            self._probe(vocabulary)

    def extra(self, name: str) -> Any:
        return getattr(self.stock, EXTRA)[name]

    def forward(self, batch: PackedBatch, positions: torch.Tensor | None) -> Any:
        """The stock model's output, in which per-token logits are [1, len(positions), ...].

        Positions count in the decoder's row, if there is one. None is for a head that reads each sequence's first
        token, or its mean. The output's `first_states()` gives the first tokens' hidden states.
        """
        arguments, places = self._packed(batch) if self.is_packed else self._padded(batch)
        starts = (batch.decoder or batch).boundaries.offsets[:-1]
        if self.is_packed and self.thins_last_layer:
            arguments["packed_rows"] = WantedRows.of(starts, positions, len(batch.input_ids))
        last_stack = self.stock.get_decoder() if batch.decoder else self.stock.base_model
        hidden: list[torch.Tensor] = []

        def states_at(wanted: torch.Tensor) -> torch.Tensor:
            return hidden[-1].flatten(0, 1).index_select(0, wanted if places is None else places[wanted])

        def note(_module: torch.nn.Module, _inputs: Any, output: Any) -> None:
            hidden.append(output[0])

        def narrow(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            note(module, inputs, output)
            if positions is not None:
                output["last_hidden_state"] = states_at(positions)[None]
            elif self.is_packed and getattr(self.stock.config, "classifier_pooling", None) == "mean":
                output["last_hidden_state"] = _means(hidden[-1][0], batch.boundaries.offsets)[:, None]
            elif self.is_packed:
                output["last_hidden_state"] = states_at(starts)[:, None]

        def pool_every_sequence(_module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            # BERT's pooler is given the row, and ALBERT's its first token.
            return inputs[0][0, starts, None] if inputs[0].dim() == 3 else states_at(starts)

        with ExitStack() as hooks:
            if self.is_packed and getattr(last_stack, "pooler", None) is not None:
                hooks.enter_context(last_stack.encoder.register_forward_hook(note))
                hooks.enter_context(last_stack.pooler.register_forward_pre_hook(pool_every_sequence))
            hooks.enter_context(last_stack.register_forward_hook(narrow))
            output = self.stock(**arguments, **self._constants)
        output.first_states = lambda: states_at(starts)
        return output

    def _inputs(self, batch: PackedBatch) -> dict[str, torch.Tensor]:
        return {"input_ids": batch.input_ids} | ({"token_type_ids": batch.segment_ids} if self._has_segments else {})

    def _packed(self, batch: PackedBatch) -> tuple[dict[str, Any], None]:
        inputs = self._inputs(batch) | {"position_ids": batch.position_ids + self._first_position}
        attention = {"packed_boundaries": batch.boundaries, "packed_kernel": KERNELS[self.kernel]}
        return {name: tensor[None] for name, tensor in inputs.items()} | attention, None

    def _padded(self, batch: PackedBatch, prefix: str = "") -> tuple[dict[str, Any], torch.Tensor]:
        """The inputs as padded rows, and the place in them of each token that may have a label."""
        rows, width = len(batch.boundaries.lengths), batch.boundaries.longest
        places = ((batch.position_ids == 0).cumsum(0) - 1) * width + batch.position_ids
        padded = {}
        for name, tensor in (self._inputs(batch) | {"attention_mask": torch.ones_like(batch.input_ids)}).items():
            blank = tensor.new_full((rows * width,), self._pad_id if name == "input_ids" else 0)
            padded[prefix + name] = blank.index_copy(0, places, tensor).view(rows, width)
        if batch.decoder:
            decoder, places = self._padded(batch.decoder, "decoder_")
            padded |= decoder
        return padded, places

    def _assume_path(self) -> None:
        """A plan's model has no weights to probe with, so the family's own word is taken."""
        self.is_packed = self.stock._supports_attention_backend and not self.stock.config.is_encoder_decoder
        if self.is_packed:
            self.stock.config._attn_implementation = IMPLEMENTATION

    @torch.no_grad()
    def _probe(self, vocabulary: Vocabulary) -> None:
        """Pack only if that gives what each sequence gives alone: some families ignore the attention function."""
        config, rng = self.stock.config, np.random.default_rng(0)
        ordinary = np.flatnonzero(~vocabulary.is_special[: getattr(config, "decoder_vocab_size", None)])
        longest = min(9, getattr(config, "max_position_embeddings", 9) - self._first_position)
        examples = [
            Example(rng.choice(ordinary, n), decoder_ids=rng.choice(ordinary, m) if config.is_encoder_decoder else None)
            for n, m in ((longest, 2), (3, 4), (2, 1))
        ]
        chosen_kernel, own_attention = self.kernel, config._attn_implementation
        self.kernel = "plain"
        self.stock.eval()
        try:
            alone = [self.stock(**_alone(example), **self._constants) for example in examples]
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"The model does not run: {brief(error)}", "Mend the config or model.overrides.") from error
        # Encoder-decoders take no position ids.
        ways = [] if config.is_encoder_decoder else [(True, True)] * self.thins_last_layer + [(True, False)]
        for self.is_packed, self.thins_last_layer in [*ways, (False, False)]:
            config._attn_implementation = IMPLEMENTATION if self.is_packed else own_attention
            if self._reproduces(alone, PackedBatch.of(examples, terms=())):
                break
        else:
            raise UserError(
                f"model.name: {config.model_type} gives other results in a batch than alone.", "Choose another family."
            )
        self.kernel = chosen_kernel
        self.stock.train()

    def _reproduces(self, alone: list[Any], batch: PackedBatch) -> bool:
        is_per_sequence = type(self.stock).__name__.endswith("ForSequenceClassification")
        rows = batch.decoder or batch
        last_tokens = rows.boundaries.offsets[1:].long() - 1
        try:
            together = self(batch, None if is_per_sequence else last_tokens)
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError, AttributeError) as error:
            log.debug("The probe failed: %s", brief(error))
            return False
        for name in (name for name in together if name.endswith("logits")):
            is_per_token = name.startswith(("logits", "prediction")) and not is_per_sequence
            expected = torch.cat([(one[name][0, -1] if is_per_token else one[name]).flatten() for one in alone])
            found = together[name].flatten()
            if found.shape != expected.shape or not (found - expected).norm() <= 1e-4 * expected.norm():
                return False
        return True


def _do_nothing(*_: Any) -> None:
    pass


def _means(states: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    # `unsafe` leaves out a check of the offsets that would wait for the device.
    return torch.segment_reduce(states.float(), "mean", offsets=offsets, unsafe=True).to(states.dtype)


def _alone(example: Example) -> dict[str, torch.Tensor]:
    sides = {"input_ids": example.input_ids, "decoder_input_ids": example.decoder_ids}
    return {name: torch.from_numpy(ids)[None] for name, ids in sides.items() if ids is not None}
