"""Setting a small part of a corpus aside. The choice depends on the text alone, so that runs compare."""

from pretrain.data.store.corpus import Corpus, Span
from pretrain.data.stream.order import Permutation

MAX_TOKENS = 1 << 18
_MAX_DOCUMENTS = 2048
_ENOUGH_TOKENS = 256


def hold_out(corpus: Corpus, share: float) -> tuple[Corpus, Corpus]:
    """The rest, and the part: whole documents where they are small enough, else the end of one."""
    floor = min(_ENOUGH_TOKENS, corpus.num_tokens // 10) if share else 0
    budget = min(max(int(share * corpus.num_tokens), floor), MAX_TOKENS)
    order = Permutation(corpus.num_documents, "holdout")
    candidates = [corpus.document(order[turn]) for turn in range(min(corpus.num_documents, _MAX_DOCUMENTS))]
    chosen: list[Span] = []
    too_long: list[Span] = []
    room = budget
    for begin, end in candidates:
        if end - begin <= room:
            chosen.append((begin, end))
            room -= end - begin
        else:
            too_long.append((begin, end))
    if too_long and room > budget // 2 and not corpus.has_whole_records:
        chosen.append((too_long[0][1] - room, too_long[0][1]))
    chosen.sort()
    return corpus.without(chosen), corpus.select(chosen)
