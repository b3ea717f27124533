import re

from pretrain.config.parsing import experiment_parser
from pretrain.config.reference_page import PAGE, page
from tests.support.workspace import ROOT


def test_the_page_is_that_of_todays_dataclasses():
    assert (ROOT / PAGE).read_text() == page(), "run `python -m pretrain.config.reference_page`"


def test_it_explains_every_key_that_the_command_line_takes():
    defaults = experiment_parser("pretrain").get_defaults()
    explained = re.findall(r"^\| `([\w.]+)` \| .+ \| `.+` \| .+ \|$", page(), re.MULTILINE)
    assert sorted(explained) == sorted(set(defaults.keys()) - {"config"})
