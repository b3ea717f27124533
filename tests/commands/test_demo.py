import re

import pytest

from pretrain.demo import demonstrate


@pytest.mark.integration
def test_a_short_demo_beats_word_frequency_and_fills_masks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["--steps=200", "--batch.sequences=16", "--tokenizer.vocab_size=512", "--data.cache=cache"]
    assert (
        demonstrate(
            [*flags, "--model.name=modernbert-tiny", "--model.overrides.hidden_size=64", "--deepspeed=zero0_fp32"]
        )
        == 0
    )
    said = capsys.readouterr().out
    loss, baseline = map(float, re.search(r"Validation loss ([\d.]+), against ([\d.]+)", said).groups())
    assert loss < baseline - 0.2
    assert said.count("%)") == 12
