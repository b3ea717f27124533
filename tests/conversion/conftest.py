import json

import pytest

from pretrain.main import main


@pytest.fixture
def convert(capsys):
    """Runs the command, and returns its report."""

    def run(*arguments, **overrides):
        capsys.readouterr()
        status = main(["convert", "--json", "--overrides", json.dumps(overrides), *map(str, arguments)])
        output = capsys.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail as a user's mistake, and returns its message."""

    def run(*arguments, **overrides):
        capsys.readouterr()
        assert main(["convert", "--overrides", json.dumps(overrides), *map(str, arguments)]) == 2
        return capsys.readouterr().err

    return run
