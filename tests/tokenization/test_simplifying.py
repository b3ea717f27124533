"""`tokenizer.straight_quotes` and `tokenizer.character_coverage`, seen through stock `transformers`."""

import pytest
import transformers

from pretrain import UserError
from pretrain.preparation.tokenizer import save_trained_tokenizer
from tests.support.workspace import StopAfter, write_jsonl

CURLY, STRAIGHT = "\u201cShe didn\u2019t say \u2018no\u2019\u201d", "\"She didn't say 'no'\""
KINDS = ["wordpiece", "bpe", "unigram", "char", "space"]


def settings_for(workspace, texts, **keys):
    write_jsonl(corpus := workspace.folder / "own.jsonl", texts)
    keys = {"name": "null", "vocab_size": 300} | keys
    return {"data.train": corpus} | {f"tokenizer.{key}": value for key, value in keys.items()}


def trained(workspace, name, texts, **keys):
    save_trained_tokenizer(workspace.experiment(**settings_for(workspace, texts, **keys)), workspace.folder / name)
    return transformers.AutoTokenizer.from_pretrained(workspace.folder / name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_of_curly_quotes_reads_straight_ones_alike(workspace, kind):
    usual = trained(workspace, "usual", [CURLY] * 20, kind=kind)
    straight = trained(workspace, "straight", [CURLY] * 20, kind=kind, straight_quotes=True)
    assert usual(CURLY).input_ids != usual(STRAIGHT).input_ids
    assert straight(CURLY).input_ids == straight(STRAIGHT).input_ids
    assert straight.unk_token_id not in straight(STRAIGHT).input_ids
    assert straight(CURLY, return_offsets_mapping=True).offset_mapping[-2][1] == len(CURLY)


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "char"])
def test_only_the_rarest_characters_outside_ascii_lose_their_token(workspace, kind):
    texts = ["the cat sat on the mat"] * 45 + ["é " * 5, "ж", "ñ ñ", "Q"]  # 1,005 characters, so 4 may go

    def unknown(tokenizer):
        return {letter for letter in "éжñQ" if tokenizer.unk_token_id in tokenizer(letter).input_ids}

    assert not unknown(trained(workspace, "all", texts, kind=kind))
    assert unknown(trained(workspace, "most", texts, kind=kind, character_coverage=0.996)) == {"ж", "ñ"}


@pytest.mark.slow
def test_a_run_trains_on_straight_quotes_and_resumes_only_with_them(workspace):
    def settings(text, **keys):
        return settings_for(workspace, [f"{text} {n}" for n in range(60)], **keys) | {"steps": 3, "eval_every": 0}

    workspace.train("straight", **settings(STRAIGHT))
    workspace.train("curly", callbacks=[StopAfter(1)], **settings(CURLY, straight_quotes=True))
    with pytest.raises(UserError, match=r"tokenizer\.straight_quotes"):
        workspace.train("curly", **settings(CURLY))
    workspace.train("curly", **settings(CURLY, straight_quotes=True))
    assert workspace.series("curly") == workspace.series("straight")
