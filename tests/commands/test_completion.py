"""Pressing Tab in a real, interactive bash."""

import os
import pty
import subprocess

import pytest

from pretrain.commands import COMMANDS, command_module
from pretrain.main import main
from tests.support.processes import PATIENCE


def completed(folder, lines):
    """Each line as bash runs it after a Tab at its end."""
    keyboard, terminal = pty.openpty()
    (folder / "rc").write_text('source completion.sh\npretrain() { echo "$*" >>typed; }\nPS1=ready\n')
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb", "INPUTRC": "/dev/null"}
    streams = {"stdin": terminal, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    command = ["bash", "--rcfile", "rc", "-i"]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams) as bash:
        said = b""
        while not said.endswith(b"ready"):
            letter = os.read(bash.stderr.fileno(), 1)
            assert letter, said
            said += letter
        os.write(keyboard, "".join([*(f"pretrain {line}\t\n" for line in lines), "exit\n"]).encode())
        bash.communicate(timeout=PATIENCE)
    os.close(keyboard)
    os.close(terminal)
    return (folder / "typed").read_text().splitlines()


@pytest.mark.integration
def test_commands_flags_values_and_files_complete(tmp_path, capsys):
    assert main(["completion"]) == 0
    (tmp_path / "completion.sh").write_text(capsys.readouterr().out)
    (tmp_path / "my run.yaml").touch()
    expected = {
        "--optimizer.weight": "--optimizer.weight_decay",
        "train --steps 5 --objective.masking sp": "train --steps 5 --objective.masking span",
        "prepare --config my": "prepare --config my run.yaml",
        "prepare --data.train my": "prepare --data.train my run.yaml",
        "launch --hostf": "launch --hostfile",
        "migrate one": "migrate oneflow",
    }
    for name in COMMANDS:
        flag = max(
            (flag for action in command_module(name).parser()._actions for flag in action.option_strings), key=len
        )
        expected |= {name[:-1]: name, f"{name} {flag[:-1]}": f"{name} {flag}"}
    assert completed(tmp_path, expected) == list(expected.values())
