"""A new callback of every rank, and the order of a run's stages."""

from dataclasses import replace

import pytest

from pretrain import UserError
from pretrain.training import run
from pretrain.training.callbacks.base import EveryRankCallback, Vote
from tests.support.objectives import settings_for


class StopAtStep3(EveryRankCallback):
    steps = 0

    def on_step_end(self, step):
        self.steps = step.after.steps
        step.extra_metrics["doubled"] = 2 * self.steps

    def vote(self):
        return Vote.STOP if self.steps == 3 else Vote.NOTHING


def test_a_new_callback_adds_a_metric_and_stops_the_run_with_a_checkpoint(workspace, monkeypatch):
    assemble_loop = run.assemble_loop

    def with_one_more(*arguments):
        loop = assemble_loop(*arguments)
        return replace(loop, callbacks=[StopAtStep3(), *loop.callbacks])

    monkeypatch.setattr(run, "assemble_loop", with_one_more)
    assert not workspace.train().finished
    assert (workspace.series(key="doubled"), workspace.checkpoints()) == ([2, 4, 6], ["step-3"])


@pytest.mark.parametrize("mistake", ["compress.width", "data.probe"])
def test_a_task_reports_a_mistake_before_it_tokenizes_its_corpus(workspace, capsys, mistake):
    settings = settings_for(workspace, "cls_mlm") | {"eval_every": 3}
    (workspace.folder / "unlabelled.jsonl").write_text('{"text": "a"}\n')
    wrong = {"compress.width": 4096, "data.probe": str(workspace.folder / "unlabelled.jsonl")}[mistake]
    with pytest.raises(UserError, match=mistake):
        workspace.train(**settings | {mistake.replace(".", "__"): wrong})
    assert f"Tokenizing {settings['data__train']}" not in capsys.readouterr().out
    workspace.train(**settings)
    assert f"Tokenizing {settings['data__train']}" in capsys.readouterr().out
