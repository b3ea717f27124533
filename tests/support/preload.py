"""What the fork server imports once, so that each process that a test starts need not."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: F401
import transformers.models.bert.modeling_bert  # noqa: F401

import pretrain.training.run  # noqa: F401
