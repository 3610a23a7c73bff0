"""What can be read from the Dockerfile without a Docker engine."""

import os
import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def instructions(target):
    """The stage's own, after those of the stages that it is built on."""
    text = (CHECKOUT / "Dockerfile").read_text()
    stage = re.search(rf"^FROM (\S+) AS {re.escape(target)}\n(.*?)(?=^FROM |\Z)", text, re.M | re.S)
    return instructions(stage[1]) + stage[2] if stage else ""


@pytest.mark.parametrize("target", ["cpu", "cuda", "gaudi", "ray"])
def test_the_model_cache_is_a_volume(target):
    text = instructions(target)
    [cache] = re.findall(r"^ENV .*\bHF_HOME=(\S+)", text, re.M)
    assert cache in re.findall(r"^VOLUME (\S+)", text, re.M)


def torch_install(target, **build_arguments):
    """The arguments that the shell gives pip."""
    [command] = re.findall(r"^RUN pip (.* torch)$", instructions(target).replace("\\\n", ""), re.M)
    environment = {"PATH": os.defpath} | build_arguments
    return subprocess.check_output(f"echo {command}", shell=True, text=True, env=environment)


def test_the_cuda_image_takes_pips_own_torch_unless_an_index_is_named():
    for unset in ({}, {"TORCH_INDEX_URL": ""}):
        assert "--index-url" not in torch_install("cuda", **unset)
    assert "--index-url mirror torch" in torch_install("cuda", TORCH_INDEX_URL="mirror")
    assert "\nARG TORCH_INDEX_URL\n" in instructions("cuda")


@pytest.mark.parametrize("target", ["cpu", "ray"])
def test_the_other_images_install_the_cpu_build_of_torch_before_hotslot(target):
    """test_install_torch.py runs the script as these steps do."""
    steps = [
        "COPY constraints.txt /opt/hotslot/\n",
        "ARG TORCH_INDEX_URL\n",
        "COPY install_torch.py /opt/hotslot/\n",
        "RUN python /opt/hotslot/install_torch.py --build cpu ",
        "RUN pip install ",
    ]
    assert steps == sorted(steps, key=instructions(target).index)
    assert "!install_torch.py" in (CHECKOUT / ".dockerignore").read_text().split()


def test_the_default_image_is_cpu_and_all_the_others_can_run_replicas():
    text = (CHECKOUT / "Dockerfile").read_text()
    assert re.findall(r"^FROM \S+ AS (\S+)", text, re.M)[-1] == "cpu"
    for target in ("cuda", "gaudi", "ray"):
        assert re.search(r"pip install .*\[(\w+,)?ray\]", instructions(target))
