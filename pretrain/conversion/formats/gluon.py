"""GluonNLP's `.params` files: MXNet's list of named arrays, with the vocabulary in a different order."""

import functools
import math
import struct
from pathlib import Path
from typing import IO, Any

import torch

from pretrain.conversion.sidecar_files import add_sidecars, single
from pretrain.conversion.source import LazyTensor, SourceModel
from pretrain.conversion.torch_files import damaged, read_values
from pretrain.errors import UserError
from pretrain.storage.text import open_bytes, read_json
from pretrain.tokenization.tokenizer import load_tokenizer

_LIST_MAGIC = struct.pack("<QQ", 0x112, 0)
_ARRAY_MAGIC = 0xF993FAC9
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.uint8, torch.int32, torch.int8, torch.int64)
_IN_A_LAYER = {
    **{f"attention_cell.proj_{role}": f"attention.self.{role}" for role in ("query", "key", "value")},
    "proj": "attention.output.dense",
    "layer_norm": "attention.output.LayerNorm",
    "ffn.ffn_1": "intermediate.dense",
    "ffn.ffn_2": "output.dense",
    "ffn.layer_norm": "output.LayerNorm",
}
_MODULES = {
    "word_embed.0": "bert.embeddings.word_embeddings",
    "token_type_embed.0": "bert.embeddings.token_type_embeddings",
    "encoder.layer_norm": "bert.embeddings.LayerNorm",
    **{rf"encoder.transformer_cells.(\d+).{t}": rf"bert.encoder.layer.\1.{ours}" for t, ours in _IN_A_LAYER.items()},
    "pooler": "bert.pooler.dense",
    "classifier": "cls.seq_relationship",
    "decoder.0": "cls.predictions.transform.dense",
    "decoder.2": "cls.predictions.transform.LayerNorm",
    "decoder.3": "cls.predictions.decoder",
}
_RULES = {rf"{theirs}\.(?P<kind>\w+)": rf"{ours}.\g<kind>" for theirs, ours in _MODULES.items()}
_RULES["encoder.position_weight"] = "bert.embeddings.position_embeddings.weight"
_SWAPPED_TO_THE_FRONT = ("[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]")


def find(path: Path) -> Path | None:
    if path.is_dir():
        return single(path.glob("*.params"))
    with open_bytes(path) as file:
        return path if path.suffix == ".params" or file.read(16) == _LIST_MAGIC else None


def read(path: Path, tokenizer: Any = None) -> SourceModel:
    with open_bytes(path) as file:
        try:
            tensors = _index(file, path)
        except (struct.error, IndexError, ValueError, OverflowError) as error:
            raise damaged(path, "it is cut short, or is not a list of MXNet's dense arrays") from error
    source = SourceModel(path, tensors, [path], fields={"model_type": "bert", "layer_norm_eps": 1e-12})
    source.rename(_RULES, required=r"encoder\.|bert(encoder|model)\d")
    _order_rows(add_sidecars(source, path.parent), tokenizer)
    return source


def _index(file: IO[bytes], path: Path) -> dict[str, LazyTensor]:
    def take(layout: str) -> tuple:
        if (size := struct.calcsize(f"<{layout}")) > path.stat().st_size:
            raise ValueError(layout)
        return struct.unpack(f"<{layout}", file.read(size))

    def read_array(start: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return read_values(path, start, math.prod(shape), dtype).view(shape)

    if file.read(16) != _LIST_MAGIC:
        raise ValueError(path)
    arrays = []
    for _ in range(*take("Q")):
        magic, storage_kind, axes = take("IiI")
        if magic not in (_ARRAY_MAGIC, _ARRAY_MAGIC + 1) or storage_kind:
            raise ValueError(magic)
        shape, dtype = take(f"{axes}q"), _DTYPES[take("iiI")[2]]
        arrays.append((shape, functools.partial(read_array, file.tell(), shape, dtype)))
        file.seek(math.prod(shape) * dtype.itemsize, 1)
    names = [take(f"{take('Q')[0]}s")[0].decode() for _ in range(*take("Q"))]
    return {name: LazyTensor(name, *array) for name, array in zip(names, arrays, strict=True)}


def _order_rows(source: SourceModel, given: Any) -> None:
    """Move each token's rows to its id in the tokenizer. A `.vocab` file lists the token of each row."""
    listing = single(source.path.parent.glob("*.vocab"), "Keep only the one that belongs to these weights there.")
    tokenizer = source.tokenizer if given is None else given
    source.files += [listing] if listing else []
    if tokenizer is None:
        if listing:
            source.tokenizer = load_tokenizer(str(listing), key="The vocabulary")
        else:
            source.notices.append("The rows stay in GluonNLP's order, in which special tokens have other ids.")
        return
    source.tokenizer, ids = tokenizer, tokenizer.get_vocab()
    pieces = sorted(ids, key=ids.__getitem__)
    if listing:
        pieces = [str(piece) for piece in read_json(listing).get("idx_to_token", [])]
    else:
        for index, token in enumerate(token for token in _SWAPPED_TO_THE_FRONT if token in ids):
            pieces[pieces.index(token)], pieces[index] = pieces[index], token
        source.notices.append(
            f"No .vocab file is beside it, so its first rows are assumed to be {', '.join(_SWAPPED_TO_THE_FRONT)}, "
            "as in GluonNLP's copies of Google's vocabularies."
        )
    if sorted(ids.get(piece, -1) for piece in pieces) != list(range(len(ids))):
        raise UserError(f"{listing or source.path} has other tokens than the tokenizer.", "Use the model's own.")
    former_ids = torch.tensor([ids[piece] for piece in pieces]).argsort().tolist()
    decoder = "cls.predictions.decoder"
    for name in ("bert.embeddings.word_embeddings.weight", f"{decoder}.weight", f"{decoder}.bias"):
        if (tensor := source.tensors.get(name)) and tensor.shape[:1] >= (len(ids),):  # else it is refused later
            source.tensors[name] = tensor.map(lambda rows: rows[[*former_ids, *range(len(ids), len(rows))]])
