"""Running a stock model on a packed row, with its heads on the labelled positions only."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from pretrain.errors import UserError, brief
from pretrain.models.attention.kernels import IMPLEMENTATION, KERNELS, without_cudnn_attention
from pretrain.models.batch import PackedBatch
from pretrain.models.building import first_position
from pretrain.models.cpu_gradients import sum_gradients_in_fp32
from pretrain.models.exporting import EXTRA
from pretrain.models.optimized import OPTIMIZATIONS
from pretrain.models.optimized.filler import with_filler_tokens
from pretrain.models.optimized.last_layer import WantedRows
from pretrain.models.stock_reference import StockReference
from pretrain.models.subclasses import CUSTOM_CLASS, accepted_inputs
from pretrain.models.substitution import ModelSnapshot
from pretrain.tokenization.tokenizer import Vocabulary

_CPU = torch.device("cpu")

log = logging.getLogger(__name__)


class PackedModel(torch.nn.Module):
    """Hooks pass the model's own heads just the hidden states that have labels, so no family needs code here.

    The stock model is changed in place, until `restore`. Each change is checked against its results from before.
    """

    def __init__(
        self,
        stock: transformers.PreTrainedModel,
        vocabulary: Vocabulary,
        kernel: str,
        device: torch.device = _CPU,
        optimized: bool = True,
    ) -> None:
        super().__init__()
        self.stock, self.device, self.optimized = stock, device, optimized
        self.optimizations: list[str] = []
        """The names of those in use."""
        self._untouched = ModelSnapshot(stock)
        self._first_position = first_position(stock)
        self._pad_id = vocabulary.pad_id
        accepted = accepted_inputs(stock)
        self._has_segments = "token_type_ids" in accepted and getattr(stock.config, "type_vocab_size", 0) > 1
        self._constants = {
            key: value for key, value in (("return_dict", True), ("use_cache", False)) if key in accepted
        }
        self._wanted_kernel = kernel
        self.kernel = "plain"  # for the checks, since the model is not on its device yet
        try:
            if device.type == "cpu":
                sum_gradients_in_fp32(stock)
            self._prepare(vocabulary)
        except BaseException:
            self.restore()
            raise
        self.kernel = kernel
        stock.train()

    def restore(self) -> None:
        """Give the stock model back its classes, attributes, hooks and attention. Its weights keep their values."""
        self._untouched.restore()

    def extra(self, name: str) -> Any:
        return getattr(self.stock, EXTRA)[name]

    def forward(self, batch: PackedBatch, positions: torch.Tensor | None) -> Any:
        """The stock model's output, in which per-token logits are [1, len(positions), ...].

        Positions count in the decoder's row, if there is one. None is for a head that reads each sequence's first
        token, or its mean. The output's `first_states()` gives the first tokens' hidden states.
        """
        fills = "filler" in self.optimizations
        row = with_filler_tokens(batch) if fills else batch
        arguments, indices = self._packed(row) if self.is_packed else self._padded(row)
        starts = (batch.decoder or batch).boundaries.offsets[:-1]
        if "last_layer" in self.optimizations:
            arguments["packed_rows"] = WantedRows.of(starts, positions, len(row.input_ids), fills)
        last_stack = self.stock.get_decoder() if batch.decoder else self.stock.base_model
        hidden: list[torch.Tensor] = []

        def states_at(wanted: torch.Tensor) -> torch.Tensor:
            return hidden[-1].flatten(0, 1).index_select(0, wanted if indices is None else indices[wanted])

        def record(_module: torch.nn.Module, _inputs: Any, output: Any) -> None:
            hidden.append(output[0])

        def narrow(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            record(module, inputs, output)
            if positions is not None:
                output["last_hidden_state"] = states_at(positions)[None]
            elif self.is_packed and getattr(self.stock.config, "classifier_pooling", None) == "mean":
                without_filler = hidden[-1][0, : len(batch.input_ids)]
                output["last_hidden_state"] = sequence_means(without_filler, batch.boundaries.offsets)[:, None]
            elif self.is_packed:
                output["last_hidden_state"] = states_at(starts)[:, None]

        def pool_every_sequence(_module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            # BERT's pooler is given the row, and ALBERT's its first token.
            return inputs[0][0, starts, None] if inputs[0].dim() == 3 else states_at(starts)

        with ExitStack() as hooks:
            if self.is_packed and getattr(last_stack, "pooler", None) is not None:
                hooks.enter_context(last_stack.encoder.register_forward_hook(record))
                hooks.enter_context(last_stack.pooler.register_forward_pre_hook(pool_every_sequence))
            hooks.enter_context(last_stack.register_forward_hook(narrow))
            output = self.stock(**arguments, **self._constants)
        output.first_states = lambda: states_at(starts)
        return output

    def last_states(self, batch: PackedBatch, positions: torch.Tensor) -> torch.Tensor:
        """The encoder's output, with a row for each position. The model may have any head for tokens, or none."""
        outputs: list[Any] = []
        with ExitStack() as hooks:
            hooks.enter_context(self.stock.base_model.register_forward_hook(lambda *call: outputs.append(call[-1])))
            if (projection := self.stock.get_output_embeddings()) is not None:  # nobody wants these logits
                hooks.enter_context(projection.register_forward_pre_hook(lambda _, inputs: inputs[0][..., :0, :]))
            self(batch, positions)
        return outputs[0]["last_hidden_state"][0]  # by now that of the positions, in a padded batch too

    def by_token(self, batch: PackedBatch, values: torch.Tensor) -> torch.Tensor:
        """What a module inside the model gave for the batch, without the rows of padding and filler."""
        rows = values.flatten(0, 1)
        return rows[: len(batch.input_ids)] if self.is_packed else rows.index_select(0, _padded_places(batch))

    def _inputs(self, batch: PackedBatch) -> dict[str, torch.Tensor]:
        return {"input_ids": batch.input_ids} | ({"token_type_ids": batch.segment_ids} if self._has_segments else {})

    def _packed(self, batch: PackedBatch) -> tuple[dict[str, Any], None]:
        inputs = self._inputs(batch) | {"position_ids": batch.position_ids + self._first_position}
        attention = {"packed_boundaries": batch.boundaries, "packed_kernel": KERNELS[self.kernel]}
        is_fused_on_cpu = "attention" in self.optimizations and self._wanted_kernel == "sdpa"
        attention["packed_optimized"] = is_fused_on_cpu or self.kernel == "triton"
        return {name: tensor[None] for name, tensor in inputs.items()} | attention, None

    def _padded(self, batch: PackedBatch, prefix: str = "") -> tuple[dict[str, Any], torch.Tensor]:
        """The inputs as padded rows, and the index in them of each token that may have a label."""
        rows, width = len(batch.boundaries.lengths), batch.boundaries.longest
        indices, padded = _padded_places(batch), {}
        for name, tensor in (self._inputs(batch) | {"attention_mask": torch.ones_like(batch.input_ids)}).items():
            blank = tensor.new_full((rows * width,), self._pad_id if name == "input_ids" else 0)
            padded[prefix + name] = blank.index_copy(0, indices, tensor).view(rows, width)
        if batch.decoder:
            decoder, indices = self._padded(batch.decoder, "decoder_")
            padded |= decoder
        return padded, indices

    @without_cudnn_attention()
    def _prepare(self, vocabulary: Vocabulary) -> None:
        stock, reference = self.stock.eval(), None
        should_pack = stock._supports_attention_backend and not stock.config.is_encoder_decoder
        with torch.set_grad_enabled(should_pack and self.optimized):  # only packed models get our backward passes
            if stock.device.type == "meta":  # a plan's model has no weights to check with
                self._set_packed(should_pack)
            else:
                reference = StockReference(stock, vocabulary, **self._constants)
                self._choose_packing(reference, should_pack)
            situation = self.device, self.is_packed, reference is None
            names = [name for name, row in OPTIMIZATIONS.items() if self.optimized and row.suits(*situation)]
            if names and self._try_optimizations(names, reference):
                for name in names:  # one at a time, to find those at fault
                    if fault := self._try_optimizations([name], reference):
                        log.warning("The optimized module %r is turned off, which is slower: %s", name, fault)

    def _set_packed(self, is_packed: bool) -> None:
        self.is_packed = is_packed
        if is_packed:
            self.stock.config._attn_implementation = IMPLEMENTATION
            # A packed row has no padding, and GPT-2's search for some would wait for the device in every pass.
            vars(self.stock.base_model)["warn_if_padding_and_no_attention_mask"] = lambda *_: None

    @torch.no_grad()
    def _choose_packing(self, reference: StockReference, should_pack: bool) -> None:
        """Pack only if that gives what each sequence gives alone: some families ignore the attention function."""
        config, unpacked = self.stock.config, ModelSnapshot(self.stock)
        if not config.is_encoder_decoder:  # those take no position ids
            self._set_packed(True)
            if not (fault := reference.find_difference(self)):
                return
            unpacked.restore()
            if should_pack:
                log.warning("This %s model runs padded, which is slower. When packed, %s", config.model_type, fault)
        self._set_packed(False)
        if reference.find_difference(self):
            custom = getattr(config, CUSTOM_CLASS, None)
            name = f"model: the {custom}" if custom else f"model.name: {config.model_type}"
            remedy = "Its head must treat each position on its own." if custom else "Choose another family."
            raise UserError(f"{name} gives other results in a batch than alone.", remedy)

    def _try_optimizations(self, names: Sequence[str], reference: StockReference | None) -> str | None:
        """Install them, or leave the model as it is and return what was wrong."""
        snapshot, kept = ModelSnapshot(self.stock), self.optimizations
        try:
            added = [name for name in names if OPTIMIZATIONS[name].install(self.stock)]
            self.optimizations = kept + added
            if not reference or not added:
                return None
            with torch.random.fork_rng(devices=[]):
                passed = all(OPTIMIZATIONS[name].self_test() for name in added)
            fault = reference.find_difference(self) if passed else "its results differ from the stock module's"
        except (RuntimeError, AttributeError, TypeError) as error:  # some use private operators of PyTorch
            fault = brief(error)
        if fault:
            snapshot.restore()
            self.optimizations = kept
        return fault


def _padded_places(batch: PackedBatch) -> torch.Tensor:
    return ((batch.position_ids == 0).cumsum(0) - 1) * batch.boundaries.longest + batch.position_ids


def sequence_means(states: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    # `unsafe` leaves out a check of the offsets that would wait for the device.
    return torch.segment_reduce(states.float(), "mean", offsets=offsets, unsafe=True).to(states.dtype)
