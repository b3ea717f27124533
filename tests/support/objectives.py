"""Each objective on a small model and a corpus that suits it, and its loss as stock transformers computes it."""

import json

import torch
import transformers
from torch.nn import functional

from pretrain.models.presets import PRESETS
from pretrain.objectives import OBJECTIVES
from tests.support.embeddings import write_encoder
from tests.support.questions import make_questions, write_rows
from tests.support.workspace import NO_DROPOUT, PIECES, WORDS

_SMALL = {
    **dict.fromkeys(["hidden_size", "dim", "n_embd", "d_model", "pooler_hidden_size"], 16),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 24),
    "embedding_size": 8,
}
_COLUMNS = {
    "regression": {"data__label_column": "score"},
    "multilabel": {"data__label_column": "tags"},
    "contrastive": {"data__text_column": "target", "data__target_column": "text"},
}


def small(preset):
    shape = {key: value for key, value in _SMALL.items() if key in PRESETS[preset]}
    own = {"modernbert-tiny": {"local_attention": 8}, "t5-tiny": {"d_kv": 8}}.get(preset, {})
    return shape | own | NO_DROPOUT | ({"classifier_dropout_prob": 0.0} if "albert" in preset else {})


def settings_for(workspace, objective, preset=None):
    """Writes a table in which labels and translations follow from the text."""
    preset = preset or OBJECTIVES[objective].default_model
    vocabulary, table = workspace.folder / "sentinels.txt", workspace.folder / "table.jsonl"
    vocabulary.write_text("\n".join(pieces := [*PIECES, *(f"<extra_id_{number}>" for number in range(8))]))
    own = dict(_COLUMNS.get(objective, {}))
    if objective == "distill":
        own["teacher__name"] = teacher = workspace.folder / "teacher"
        if not teacher.exists():
            write_encoder(teacher, "bert", transformers.AutoModelForMaskedLM, pieces)
    rows = []
    for number, text in enumerate(workspace.documents):
        row = {"text": text, "label": "abc"[WORDS.index(text.split()[0]) % 3], "target": " ".join(text.split()[:6])}
        row |= {"score": len(text) / 200, "tags": [word[0] for word in text.split()]}
        rows.append(row | {"text_b": workspace.documents[number - 1] if number % 2 else ""})
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if objective == "qa":
        table = write_rows(workspace.folder / "questions.jsonl", make_questions(unanswerable=True, longest=24))
    return {
        "objective__name": objective,
        "model__name": preset,
        "model__overrides": small(preset),
        "tokenizer__name": vocabulary,
        "data__train": table,
        "data__holdout": 0.15,
    } | own


def _rows(rows, fill):
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, fill).long()


def _labels(examples, term, like):
    labels = torch.full_like(like, -100)
    for row, example in enumerate(examples):
        if term in example.targets:
            labels[row, example.targets[term].positions] = torch.tensor(example.targets[term].labels).long()
    return labels


def _contrastive_loss(model, examples):
    """One sequence at a time. A copy of the query, or of the positive of such a copy, is no negative."""
    pairs = [[ids.tolist() for ids in torch.tensor(e.input_ids).split(e.sequence_lengths)] for e in examples]
    queries, positives = (
        functional.normalize(torch.cat([model(torch.tensor([ids])).last_hidden_state.mean(1) for ids in side]))
        for side in zip(*pairs, strict=True)
    )
    is_match = torch.tensor([[other == query or [query, other] in pairs for _, other in pairs] for query, _ in pairs])
    scores = (20 * queries @ positives.T).masked_fill(is_match.fill_diagonal_(False), -torch.inf)
    return functional.cross_entropy(scores, torch.arange(len(pairs)))


def stock_loss(objective, model, examples):
    """On padded rows, with logits for every position, and by the model's own loss where it has one."""
    name, ids = objective.config.name, _rows([e.input_ids for e in examples], objective.vocabulary.pad_id)
    is_real = _rows([[1] * len(e.input_ids) for e in examples], 0)
    ends_a = torch.tensor([e.second_segment or len(e.input_ids) for e in examples])
    at = torch.arange(ids.shape[1])
    inputs = {"input_ids": ids, "attention_mask": is_real}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (at >= ends_a[:, None]) * is_real

    if name == "contrastive":
        return _contrastive_loss(model, examples)

    def by_hand(logits, term):
        return functional.cross_entropy(logits.flatten(0, 1), _labels(examples, term, ids).flatten())

    def per_row(term):
        return torch.tensor([example.targets[term].labels[0] for example in examples])

    if examples[0].decoder_ids is not None:
        # The model makes the decoder's input from the labels.
        return model(**inputs, labels=_rows([e.targets["lm"].labels for e in examples], -100)).loss
    if name in ("lm", "bilm"):
        if model.config.model_type == "modernbert":  # which has no causal class
            seen = (at <= at[:, None]) & is_real[:, None].bool()
            near = seen & (at[:, None] - at <= model.config.local_attention // 2)
            masks = {"full_attention": seen, "sliding_attention": near}
            inputs["attention_mask"] = {kind: torch.where(mask, 0.0, -1e9)[:, None] for kind, mask in masks.items()}
        return sum(by_hand(model(**inputs).logits, term) for term in objective.terms)
    if name == "prefixlm":
        seen = ((at < ends_a[:, None, None]) | (at <= at[:, None])) & is_real[:, None].bool()
        inputs["attention_mask"] = torch.zeros(seen.shape).masked_fill(~seen, -1e9)[:, None]
        return by_hand(model(**inputs).logits, "lm")
    if name == "cls":
        return model(**inputs, labels=per_row("cls")).loss
    if name == "multilabel":
        return model(**inputs, labels=torch.cat([torch.tensor(e.targets[name].labels) for e in examples])).loss
    if name == "regression":
        return model(**inputs, labels=per_row("regression").float()).loss
    if name == "qa":  # one sequence at a time, since the stock loss would count padding among the positions
        losses = []
        for row, example in enumerate(examples):
            start, end = torch.tensor(example.targets["span"].labels)[:, None]
            alone = {key: tensor[row : row + 1, : example.length] for key, tensor in inputs.items()}
            losses.append(model(**alone, start_positions=start, end_positions=end).loss)
        return torch.stack(losses).mean()
    if name == "tagging":
        return model(**inputs, labels=_labels(examples, "tags", ids)).loss
    labels = _labels(examples, "mlm", ids)
    if name == "distill":
        teacher = transformers.AutoModelForMaskedLM.from_pretrained(objective.head.source.source.name)
        output, wanted = model(**inputs, labels=labels), teacher(**inputs).logits.detach()
        own, wanted = ((logits[labels >= 0] / 2).log_softmax(-1) for logits in (output.logits, wanted))
        return 0.4 * output.loss + 4 * functional.kl_div(own, wanted, reduction="batchmean", log_target=True)
    if name == "cls_mlm":
        output = model(**inputs, labels=labels, output_hidden_states=True)
        classes = model.extra["classifier"](output.hidden_states[-1][:, 0])
        return output.loss + functional.cross_entropy(classes, per_row("cls"))
    if name == "electra":
        generated = model.extra["generator"](**inputs, labels=labels)
        logits = generated.logits[labels >= 0].detach().masked_fill(torch.tensor(objective.vocabulary.is_special), -1e9)
        shares = torch.cat([torch.tensor(e.targets["noise"].labels) for e in examples]) / 2**24
        filled = ids.masked_scatter(labels >= 0, (logits.softmax(-1).cumsum(-1) <= shares[:, None]).sum(-1))
        is_replaced = (labels >= 0) & (filled != labels)
        return (
            generated.loss
            + objective.config.rtd_weight * model(**inputs | {"input_ids": filled}, labels=is_replaced.long()).loss
        )
    if name in ("bert", "albert"):
        key = "sentence_order_label" if model.config.model_type == "albert" else "next_sentence_label"
        inputs[key] = per_row(objective.terms[1])
    return model(**inputs, labels=labels).loss
