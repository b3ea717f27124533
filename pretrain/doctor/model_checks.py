"""Checks that each rank runs on its device: the attention kernels, and packed models."""

import copy

import torch

from pretrain.build.packing import pack
from pretrain.config.experiment import ObjectiveConfig
from pretrain.doctor import reference
from pretrain.doctor.reference import judge, largest_error, tensor_error
from pretrain.doctor.results import Outcome
from pretrain.doctor.scratch import Scratch
from pretrain.engine.hardware import fastest_dtype
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.models.attention.kernels import KERNELS
from pretrain.models.attention.selection import find_fault
from pretrain.models.batch import PackedBatch
from pretrain.models.optimized import cuda
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.tokenization.tokenizer import Vocabulary, load_tokenizer

KERNEL_REMEDY = (
    "Install a build of torch that fits the device and its driver. Until then, choose another kernel in "
    "model.attention. If only some ranks fail, their devices may be faulty."
)
PACKING_REMEDY = (
    "Install the versions of transformers and torch in constraints.txt, and do not train until this passes. "
    "If only some ranks fail, their devices may be faulty."
)

_HEAD_SIZE = 64


def supported_dtypes(device: torch.device) -> list[torch.dtype]:
    """A CPU computes in any of them, if slowly. A GPU has those up to its fastest."""
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    return dtypes if device.type == "cpu" else dtypes[: dtypes.index(fastest_dtype(device)) + 1]


def supported_kernels(device: torch.device) -> dict[str, list[torch.dtype]]:
    dtypes = supported_dtypes(device)
    if device.type == "cpu":
        return {"sdpa": dtypes}
    # Flash attention came with Ampere, as bf16 did.
    newer = [*["triton"] * cuda.are_available(), "flash"] if torch.bfloat16 in dtypes else []
    return dict.fromkeys(newer, dtypes[1:]) | {"efficient": dtypes, "sdpa": dtypes}


def check_kernel(name: str, dtypes: list[torch.dtype], device: torch.device) -> Outcome:
    faults = {DTYPE_NAMES[dtype]: find_fault(KERNELS[name], device, dtype, _HEAD_SIZE) for dtype in dtypes}
    if found := [f"in {precision}, {fault}" for precision, fault in faults.items() if fault]:
        return " ".join(found), KERNEL_REMEDY
    return f"outputs and gradients match plain attention in {', '.join(faults)}", ""


def check_packing(family: str, scratch: Scratch) -> Outcome:
    """In fp32, where a small mistake shows, and in the fastest precision, which has other kernels."""
    device = scratch.ranks.device
    vocabulary = Vocabulary.of(load_tokenizer(str(scratch.vocabulary(reference.VOCAB_SIZE))))
    start, examples = reference.stock_model(family), reference.examples_of(reference.uneven_texts(8))
    stock = copy.deepcopy(start)
    batch = PackedBatch.of(examples, reference.FixedMasks.terms)
    # The sum, since the gradients of a mean would underflow in fp16.
    expected = reference.padded_loss(stock, examples) * len(batch.targets["mlm"].labels)
    expected.backward()
    errors = {}
    for dtype in dict.fromkeys([torch.float32, fastest_dtype(device)]):
        objective = reference.FixedMasks(ObjectiveConfig(), vocabulary, reference.MAX_LENGTH)
        model = pack(copy.deepcopy(start), objective, "auto", device, dtype)
        if not model.is_packed:
            return "packing changes the model's outputs, so it would train padded", PACKING_REMEDY
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = ModelWithLoss(model, objective).to(device)(batch.to(device), False)[0].sum()
        loss.backward()
        gradients = [{name: weight.grad for name, weight in one.named_parameters()} for one in (model.stock, stock)]
        name = DTYPE_NAMES[dtype]
        errors[f"{name} loss"] = largest_error([loss.item()], [expected.item()]), reference.LOSS_TOLERANCE[dtype]
        errors[f"{name} gradients"] = tensor_error(*gradients), reference.GRADIENT_TOLERANCE[dtype]
    return judge("error against the padded stock model", errors, PACKING_REMEDY)
