"""The files of well-known tasks as their makers publish them, against counts that use none of our readers."""

import csv
import lzma
import re
from itertools import chain

import pytest

from pretrain.data.file_patterns import find_files
from pretrain.objectives.entity_tags import entities
from tests.data.test_labelled_files import GLUE, read

PAIRS = [
    ["Text", "A sentence is read.", "5.0"],
    ['He said "no", twice.', "He refused, it seems.", "3.8"],
    ["A man sings.", "A woman\tsings.", "0.0"],
    ["Some text", "More text", "2.25"],
]
# What each of GLUE's archives holds beside train.tsv, dev.tsv and test.tsv.
BESIDE = {
    "CoLA": ["original/raw/in_domain_train.tsv", "original/tokenized/in_domain_dev.tsv"],
    "SST-2": ["original/README.txt", "original/datasetSentences.txt", "original/dictionary.txt"],
    "MRPC": ["msr_paraphrase_train.txt", "msr_paraphrase_test.txt", "dev_ids.tsv"],
    "STS-B": ["LICENSE.txt", "readme.txt", "original/sts-train.tsv", "original/sts-dev.tsv"],
    "MNLI": ["README.txt", "original/multinli_1.0_train.jsonl", "original/multinli_1.0_dev_matched.txt"],
}


@pytest.mark.parametrize("first", range(len(PAIRS)))
def test_no_scored_pair_is_taken_for_a_header(tmp_path, first):
    rows = PAIRS[first:] + PAIRS[:first]
    for delimiter in ",\t":
        with (path := tmp_path / "sts.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        assert read(path, path.read_bytes()) == ("regression", list(map(tuple, rows)))


def test_a_header_above_scored_pairs_is_no_record(tmp_path):
    content = "sentence1,sentence2,score\n" + "A man sings.,A man is singing.,4.5\nIt rains.,He eats.,0.0\n" * 3
    assert len(read(tmp_path / "sts.csv", content)[1]) == 6


def test_commas_in_a_labelled_text_make_no_scored_pair(tmp_path):
    rows = [("Main Street, New York, 10001", "", "1"), ("Elm Road, San Jose, 95112", "", "0")]
    assert read(tmp_path / "train.tsv", "".join(f"{label}\t{text}\n" for text, _, label in rows)) == ("cls", rows)


def test_wnut_has_tabs_between_sentences_and_hashes_and_quotes_as_words(tmp_path):
    content = '#\tO\n"\tO\nOslo\tB-location\n\t\n"\tO\n#\tB-group\n#yes\tI-group\n\n#\tO\n\t\n'
    task, found = read(tmp_path / "emerging.test.annotated", content)
    assert task == "tagging"
    assert [text.split("\x1f") for text, _, _ in found] == [["#", '"', "Oslo"], ['"', "#", "#yes"], ["#"]]


def test_multiword_tokens_and_empty_nodes_are_no_words(tmp_path):
    rows = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB"), ("3", "#", "SYM")]
    sentence = "# sent_id = 1\n# text = don't #\n" + "".join(f"{n}\t{w}\t_\t{t}" + "\t_" * 6 + "\n" for n, w, t in rows)
    found = read(tmp_path / "dev.conllu.xz", lzma.compress(f"{sentence}\n{sentence}\n".encode()))
    assert found == ("tagging", [("do\x1fn't\x1f#", "", "AUX\x1fPART\x1fSYM")] * 2)


@pytest.mark.parametrize("name", GLUE)
def test_a_folder_of_glue_stands_for_its_tables(tmp_path, name):
    kinds = ["_matched", "_mismatched"] if name == "MNLI" else [""]
    dev, test = ([f"{split}{kind}.tsv" for kind in kinds] for split in ("dev", "test"))
    for file in ["train.tsv", *dev, *test, *BESIDE.get(name, [])]:
        (path := tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a\tb\n")
    for key, expected in (("data.train", ["train.tsv"]), ("data.eval", dev)):
        assert [file.parts[-1] for file in find_files(str(tmp_path / name), key, tmp_path / "cache")] == expected


@pytest.mark.parametrize(("split", "count"), [("train", 5749), ("dev", 1500), ("test", 1379)])
def test_sts_b(tmp_path, shared, split, count):
    with (path := shared / f"data/tasks/stsb/stsb-en-{split}.csv").open(newline="") as file:
        expected = [tuple(map(str.strip, row)) for row in csv.reader(file)]
    assert len(expected) == count
    assert read(tmp_path / path.name, path.read_bytes()) == ("regression", expected)


@pytest.mark.parametrize(
    ("name", "sentences", "words", "mentions"),
    [
        ("wnut17/wnut17train.conll", 3394, 62730, 1975),
        ("wnut17/emerging.dev.conll", 1009, 15733, 836),
        ("wnut17/emerging.test.annotated", 1287, 23394, 1079),
        ("ud_ewt/en_ewt-ud-dev.conllu.xz", 2001, None, None),
        ("ud_ewt/en_ewt-ud-test.conllu.xz", 2077, None, None),
    ],
)
def test_tagged_sentences(tmp_path, shared, name, sentences, words, mentions):
    content = (path := shared / "data/tasks" / name).read_bytes()
    if mentions:
        expected = re.findall(r"(?m)^(\S+)\t(\S+)$", content.decode())
    else:
        expected = re.findall(r"(?m)^\d+\t([^\t]+)\t[^\t]+\t(\w+)\t", lzma.decompress(content).decode())
    task, found = read(tmp_path / path.name, content)
    texts, tags = ([record[column].split("\x1f") for record in found] for column in (0, 2))
    assert (task, len(found)) == ("tagging", sentences)
    assert list(zip(chain(*texts), chain(*tags), strict=True)) == expected
    if mentions:
        assert (len(expected), sum(len(entities(one, set())) for one in tags)) == (words, mentions)
