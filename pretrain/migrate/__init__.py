"""`pretrain migrate`: the experiment for another program's command line. One module a program."""

from collections.abc import Sequence
from types import ModuleType

from pretrain.errors import look_up
from pretrain.migrate import cxrbert, gluon, oneflow, pregenerated, uer
from pretrain.migrate.draft import Draft
from pretrain.migrate.pasted import CommandLine

PROGRAMS: dict[str, ModuleType] = {
    "cxrbert": cxrbert,
    "gluon": gluon,
    "oneflow": oneflow,
    "pregenerated": pregenerated,
    "uer": uer,
}
"""Each has a TITLE, its FLAGS, and `translate(line)`, which gives a draft."""


def migrate(source: str, words: Sequence[str]) -> Draft:
    return look_up(PROGRAMS, source, "migrate").translate(CommandLine.of(words))
