"""`model.onnx` with its tokenizer, for any batch size and length. ONNX Runtime must reproduce PyTorch's results."""

import json
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

from pretrain.conversion.formats import huggingface
from pretrain.conversion.model_card import CARD
from pretrain.conversion.sentence_files import is_embedding_model, read_embedding
from pretrain.conversion.stock_model import StockModel
from pretrain.conversion.writing import WriteOptions
from pretrain.errors import RunFailed, UserError, brief
from pretrain.models.building import max_positions
from pretrain.models.embedding import Embedding
from pretrain.models.subclasses import is_bare
from pretrain.storage.shipped import optional_library
from pretrain.storage.text import read_json
from pretrain.tokenization.fitting import takes_type_ids

FILE = "model.onnx"

_MOST_BYTES_IN_ONE_FILE = 2**31 - 2**27
"""Protocol buffers end at 2 GB, and the graph needs some of that."""
_EXAMPLE, _CHECKED = (2, 7), ((1, 3), (3, 12), (2, 300))
"""Rows and lengths. The last is beyond the usual sliding windows."""
_TOLERANCE = 1e-3
"""Of an output's largest value."""


class _Outputs(torch.nn.Module):
    def __init__(self, model: transformers.PreTrainedModel, embedding: Embedding | None) -> None:
        super().__init__()
        self.model, self.embedding = model, embedding

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, **segments)
        if not is_bare(self.model):
            return {name: output[name] for name in output if name.endswith("logits")}
        states, mask = output.last_hidden_state, attention_mask[:, :, None]
        if not self.embedding:
            return {"last_hidden_state": states}
        pooled = states[:, 0] if self.embedding.pooling == "cls" else (states * mask).sum(1) / mask.sum(1).clamp(min=1)
        pooled = functional.normalize(pooled) if self.embedding.normalizes else pooled
        return {"last_hidden_state": states, "sentence_embedding": pooled}


def write(model: StockModel, folder: Path, options: WriteOptions) -> dict[str, str]:
    _check_exportable(model, options)
    runtime, *_ = (optional_library(name, "--to onnx", "onnx") for name in ("onnxruntime", "onnx", "onnxscript"))
    names = huggingface.write(model, folder, options)
    # A folder for pretraining also holds the head for sentence pairs, which nobody deploys.
    is_masked_lm = model.class_name.endswith("ForPreTraining") and model.config.model_type != "electra"
    loader: Any = transformers.AutoModelForMaskedLM if is_masked_lm else model.model_class
    stock = loader.from_pretrained(folder, dtype=torch.float32)
    has_pooling = is_bare(stock) and is_embedding_model(folder)
    embedding = read_embedding(folder, str(model.source.path)) if has_pooling else None
    if embedding and embedding.max_length and (file := folder / "tokenizer_config.json").is_file():
        # Without sentence-transformers, only the tokenizer says where texts are cut.
        file.write_text(json.dumps(read_json(file) | {"model_max_length": embedding.max_length}, indent=2))
    module = _Outputs(stock, embedding).eval()
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        has_segments = model.source.tokenizer is None or "token_type_ids" in model.source.tokenizer.model_input_names
        has_segments &= takes_type_ids(type(stock), stock.config)
        _export(module, _inputs(stock, *_EXAMPLE, has_segments), folder / FILE)
        session = runtime.InferenceSession(str(folder / FILE), providers=["CPUExecutionProvider"])
        for rows, length in _CHECKED:
            _compare(session, module, _inputs(stock, rows, length, has_segments))
    shutil.rmtree(folder / huggingface.GENERATOR, ignore_errors=True)
    for file in (*folder.glob("*.safetensors*"), folder / CARD):
        file.unlink()
    used = {name for name in stock.state_dict() if not name.startswith("pooler.")}
    return {name: name for name in names if name in used}


def _check_exportable(model: StockModel, options: WriteOptions) -> None:
    config = model.config
    if (
        config.is_encoder_decoder
        or getattr(config, "is_decoder", False)
        or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise UserError(f"--to onnx exports encoders, and {model.class_name} is none.", "Use another exporter for it.")
    if options.dtype != torch.float32:
        raise UserError(
            "--to onnx writes float32.", "Leave --dtype out. ONNX Runtime has tools to lower the precision."
        )


def _inputs(model: Any, rows: int, length: int, has_segments: bool) -> dict[str, torch.Tensor]:
    """Each row is shorter than the one before it, and padded."""
    length, pad_id = min(length, max_positions(model) or length), model.config.pad_token_id or 0
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None] * length // rows).long()
    ids = torch.randint(model.config.vocab_size, mask.shape).masked_fill(mask == 0, pad_id)
    segments = {"token_type_ids": (torch.arange(length) > length // 2) * mask} if has_segments else {}
    return {"input_ids": ids, "attention_mask": mask} | segments


def _export(module: _Outputs, example: dict[str, torch.Tensor], file: Path) -> None:
    size = sum(parameter.nbytes for parameter in module.parameters())
    try:
        with _quiet_exporter():
            torch.onnx.export(
                module,
                f=file,
                kwargs=example,
                dynamic_shapes={name: {0: "batch", 1: "sequence"} for name in example},
                output_names=list(module(**example)),
                external_data=size > _MOST_BYTES_IN_ONE_FILE,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        problem = f"PyTorch cannot export this {type(module.model).__name__} to ONNX: {brief(error.__cause__ or error)}"
        raise RunFailed(problem, "Nothing was written.") from error
    _remove_notes(file)


def _remove_notes(file: Path) -> None:
    """The exporter notes a stack trace on each node, with this machine's paths."""
    onnx = optional_library("onnx", "--to onnx", "onnx")
    proto = onnx.load(file, load_external_data=False)
    for node in (*proto.graph.node, *(node for function in proto.functions for node in function.node)):
        del node.metadata_props[:]
    file.write_bytes(proto.SerializeToString())


def _compare(session: Any, module: _Outputs, inputs: dict[str, torch.Tensor]) -> None:
    """Only real tokens count."""
    expected, is_real = module(**inputs), inputs["attention_mask"].bool()
    found = session.run(list(expected), {name: tensor.numpy() for name, tensor in inputs.items()})
    for (name, wanted), got in zip(expected.items(), map(torch.from_numpy, found), strict=True):
        by_token = name != "sentence_embedding" and not type(module.model).__name__.endswith("SequenceClassification")
        if got.shape == wanted.shape and by_token:
            got, wanted = got[is_real], wanted[is_real]
        if got.shape != wanted.shape or not (got - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            rows, length = is_real.shape
            problem = f"ONNX Runtime gives another {name} than PyTorch, for {rows} texts of up to {length} tokens."
            raise RunFailed(problem, "Nothing was written. Try other versions of torch and onnxruntime.")


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports libraries that are absent and features that are deprecated, neither of which the user can act on."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
