"""What the fork server imports once, so that each process that a test starts need not."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: F401
import torch._inductor.compile_fx  # noqa: F401 - ZeRO-3 imports it
import transformers.models.bert.modeling_bert

import pretrain.training.run
from tests.support.garbage import freeze_live_objects

pretrain.load_experiment()
transformers.MODEL_FOR_MASKED_LM_MAPPING[transformers.BertConfig]
transformers.AutoTokenizer.register  # noqa: B018
freeze_live_objects()  # a collection would also make each fork copy their pages
