"""Which minimal pairs `pretrain evaluate` is asked to score, by its own flags or by the experiment's keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from pretrain.build.minimal_pairs import FLAG, KEY, MinimalPair, read_pairs
from pretrain.config.experiment import DataConfig
from pretrain.errors import UserError
from pretrain.evaluation.minimal_pairs import Scoring


@dataclass(frozen=True)
class PairRequest:
    files: list[str] | None
    per_set: int | None
    skip: int
    columns: Sequence[str | int] | None
    scoring: Scoring

    def read(self, data: DataConfig) -> list[MinimalPair]:
        if self.scoring not in get_args(Scoring):
            raise UserError(f"pair_scoring is {self.scoring!r}.", f"Choose {' or '.join(get_args(Scoring))}.")
        if self.columns and (len(self.columns) != 2 or self.columns[0] == self.columns[1]):
            raise UserError(f"pair_columns is {self.columns!r}.", "Name the good column, and then the bad one.")
        if self.files is not None:
            return read_pairs(self.files, data, self.per_set, self.skip, self.columns)
        if data.minimal_pairs:
            return read_pairs(
                data.minimal_pairs, data, self.per_set or data.pairs_per_set, self.skip, self.columns, KEY
            )
        if self.per_set or self.skip or self.columns or self.scoring != "pll":
            raise UserError("An option for minimal pairs is set, but no pairs are named.", f"Add `{FLAG} FILES`.")
        return []

    def is_alone(self, data: DataConfig) -> bool:
        """Whether no text is scored. An experiment file that names both pairs and training data asks for both."""
        return not data.eval and bool(self.files or (data.minimal_pairs and not data.train))
