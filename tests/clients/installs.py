"""Installs the clients under build/, apart from the server's own environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NPM_INSTALL = [
    "npm",
    "install",
    "--no-audit",
    "--no-fund",
    "--no-update-notifier",
    "--ignore-scripts",
]


def install_once(folder, pins, *commands):
    """Starts afresh if the pins have changed, or if the last install was cut short."""
    wanted, receipt = "".join(path.read_text() for path in pins), folder / "installed"
    if receipt.exists() and receipt.read_text() == wanted:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in pins:
        shutil.copy(path, folder)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for command in commands:
        subprocess.run(command, cwd=folder, env=environment, check=True)
    receipt.write_text(wanted)
    return folder


def install_python_clients():
    return install_once(
        ROOT / "build/clients/python",
        [HERE / "requirements.txt", ROOT / "constraints.txt"],
        [sys.executable, "-m", "venv", "."],
        ["bin/pip", "install", "--quiet", "-c", "constraints.txt", "-r", "requirements.txt"],
    )


def install_node_clients():
    return install_once(ROOT / "build/clients/node", [HERE / "package.json"], NPM_INSTALL)


def install_coding_agents():
    return install_once(ROOT / "build/clients/agents", [HERE / "agents/package.json"], NPM_INSTALL)
