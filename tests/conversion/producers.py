"""A small BERT, and writers of other programs' layouts that share no code with the readers."""

import json
import re
import struct

import torch
import transformers

from tests.support.workspace import PIECES, SHAPE

OVERRIDES = {"num_attention_heads": SHAPE["num_attention_heads"], "hidden_act": "gelu"}
IDS = torch.tensor([[2, 9, 4, 30, 3, 1, 17, 3]])
SEGMENTS = torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1]])


def small_bert(model_class=transformers.BertForPreTraining, seed=0, **fields):
    """With no two tensors alike, so that a wrong name shows."""
    torch.manual_seed(seed)
    model = model_class(
        model_class.config_class(**SHAPE | {"vocab_size": len(PIECES), "max_position_embeddings": 25} | fields)
    )
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model.eval()


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_weights(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@torch.no_grad()
def assert_same_logits(found, expected, atol):
    outputs = [model(IDS, token_type_ids=SEGMENTS).to_tuple() for model in (found, expected)]
    torch.testing.assert_close(*outputs, rtol=0, atol=atol)


def assert_same_model(found, expected):
    """Equal weights, and logits that show the config to be the same. A matmul's last bit depends on its addresses."""
    assert_same_weights(found.state_dict(), expected.state_dict())
    assert_same_logits(found, expected, atol=1e-6)


def write_vocabulary(folder, pieces=PIECES):
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")


def _renamed(name, changes):
    for ours, theirs in changes:
        name = re.sub(ours, theirs, name)
    return name


_GAMMA_AND_BETA = [(r"LayerNorm\.weight", "LayerNorm.gamma"), (r"LayerNorm\.bias", "LayerNorm.beta")]


def write_pretrained_bert(model, folder):
    """As pytorch-pretrained-BERT did, before torch.save wrote zip files."""
    folder.mkdir()
    state = {_renamed(name, _GAMMA_AND_BETA): t for name, t in model.state_dict().items() if "decoder.bias" not in name}
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    names = [*SHAPE, "vocab_size", "max_position_embeddings", "type_vocab_size", "hidden_act"]
    (folder / "bert_config.json").write_text(
        json.dumps({name: getattr(model.config, name) for name in names}), "utf-16"
    )
    write_vocabulary(folder)
    return folder


def write_oneflow(model, folder, has_meta=True):
    changes = [*_GAMMA_AND_BETA, (r"layer\.(\d)", r"layer_\1"), (r"embeddings\.weight", "embeddings")]
    changes += [(r"(predictions|relationship)\.bias", r"\1.output_bias"), (r"ship\.weight", "ship.output_weights")]
    variables = {"System-Train-TrainStep-PretrainJob": torch.zeros(2)}
    for name, tensor in model.named_parameters():
        name = _renamed(name, [*changes, (r"\.", "-")])
        variables[name] = tensor.T if name.endswith("-weight") else tensor[None] if "position" in name else tensor
        variables[f"{name}-m"] = torch.zeros_like(tensor)
    for name, tensor in variables.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "out").write_bytes(tensor.detach().numpy().tobytes())
        if has_meta:
            axes = "".join(f"  dim: {size}\n" for size in tensor.shape)
            (folder / name / "meta").write_text(f"shape {{\n{axes}}}\ndata_type: kFloat\n")
    (folder / "snapshot_done").touch()
    return folder


def write_gluon(model, file, without="^$"):
    """The rows are swapped as GluonNLP swaps BERT's special tokens: here, [PAD] with [UNK]."""
    changes = [
        *_GAMMA_AND_BETA,
        (r"bert.embeddings.position_embeddings.weight", "encoder.position_weight"),
        (r"bert.embeddings.(\w+)_embeddings", r"\1_embed.0"),
        ("bert.embeddings", "encoder"),
        ("bert.encoder.layer", "encoder.transformer_cells"),
        ("attention.self.", "attention_cell.proj_"),
        ("attention.output.dense", "proj"),
        ("attention.output.", ""),
        ("intermediate.dense", "ffn.ffn_1"),
        ("output.dense", "ffn.ffn_2"),
        ("output", "ffn"),
        ("bert.pooler.dense", "pooler"),
        ("cls.seq_relationship", "classifier"),
        ("cls.predictions.transform.dense", "decoder.0"),
        ("cls.predictions.transform.LayerNorm", "decoder.2"),
        ("cls.predictions.decoder", "decoder.3"),
        ("LayerNorm", "layer_norm"),
    ]
    arrays = {_renamed(name, changes): t for name, t in model.state_dict().items() if name != "cls.predictions.bias"}
    arrays = {name: tensor for name, tensor in arrays.items() if not re.match(without, name)}
    content = struct.pack("<3Q", 0x112, 0, len(arrays))
    for name, tensor in arrays.items():
        rows = tensor[[1, 0, *range(2, len(tensor))]] if name.startswith(("word_embed", "decoder.3")) else tensor
        content += struct.pack(f"<IiI{rows.ndim}q3i", 0xF993FAC9, 0, rows.ndim, *rows.shape, 1, 0, 0)
        content += rows.numpy().tobytes()
    content += struct.pack("<Q", len(arrays)) + b"".join(struct.pack("<Q", len(n)) + n.encode() for n in arrays)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    return file
