"""Turn text into BERT-family models that transformers loads. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from pretrain import api

if TYPE_CHECKING:
    from pretrain.api import *  # noqa: F403

__all__ = list(api.HOMES)
__getattr__ = api.__getattr__
