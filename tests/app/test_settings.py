import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from app.cli.commands import build_parser
from app.config.files import ConfigFiles
from app.config.keys import read_keys
from app.config.live import LiveConfig
from app.config.resolved import resolve_config
from app.config.settings import GROUPS, OPTIONS, Settings
from app.config.sources import convert_all
from app.http.listener import Listener
from llm.errors import LoadError
from tests.support.settings import resolved_config

ROOT = Path(__file__).parents[2]
SECRET = "0123456789abcdef"


def read(*arguments, **environment):
    return resolved_config(*arguments, **environment).settings


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "hotslot.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_the_defaults():
    settings = read()
    assert settings == Settings()
    assert (settings.model, settings.host, settings.port) == (
        "ibm-granite/granite-4.0-350m",
        "127.0.0.1",
        8000,
    )


def test_a_flag_beats_the_environment_which_beats_the_file(config):
    file = config('port = 1\nhost = "file"\nmax_num_seqs = 3\nenforce_eager = true')
    settings = read(
        "--config", file, "--port=3", "--no-enforce-eager", HOTSLOT_PORT="2", HOTSLOT_HOST="env"
    )
    assert settings == Settings(port=3, host="env", max_num_seqs=3)
    assert read(HOTSLOT_CONFIG=str(file)).enforce_eager


@pytest.mark.parametrize(
    "flag",
    [
        "--max-graph-capture-tokens",
        "--max_graph_capture_tokens",
        "--max-cudagraph-capture-size",
        "--prefill_cudagraph_max_handle_token",
    ],
)
def test_every_name_of_the_capture_limit(flag):
    assert read(flag, 512).max_graph_capture_tokens == 512


def test_values_as_people_type_them():
    assert read("my_org/my_model", "--served-model-name=a_b").served_model_name == ("a_b",)
    assert read("--served-model-name", "null").served_model_name == ("null",)
    assert read("--graph-queue-size", "-1").graph_queue_size == "-1"
    assert read("--max-model-len", "4K").max_model_len == 4096
    assert read("--kv-cache-memory-bytes", "1.5g").kv_cache_memory_bytes == 1_500_000_000
    assert read(HOTSLOT_DEVICE="CPU", HOTSLOT_ENFORCE_EAGER="Yes", HOTSLOT_PORT="") == Settings(
        device="cpu", enforce_eager=True
    )


def test_what_kubernetes_sets_is_not_taken_for_settings():
    links = {"HOTSLOT_PORT": "tcp://127.0.0.1:80", "HOTSLOT_PORT_80_TCP_PROTO": "tcp"}
    assert read(**links, HOTSLOT_API_SERVICE_HOST="127.0.0.1") == Settings()


def test_a_file_as_windows_saves_it(config):
    file = config(b"\xef\xbb\xbf\r\nPort = '9'\r\n\r\nMAX-NUM-SEQS = 2\r\nbackend = 'Torch'\r\n")
    assert read("--config", file) == Settings(port=9, max_num_seqs=2, backend="torch")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("max_num_seq = 2", "'max_num_seq' is not a setting; did you mean max-num-seqs"),
        ("[server]\nport = 1", "'server' is not a setting"),
        ("port = 70000", ":1: 'port' cannot be 70000"),
        ("max_waiting = 1\n[models.a]\n[models.b]\n\nmax_waiting = -1", ":5: 'max_waiting' cannot"),
        ("[models.a]\nPort = 1", ":2: port is the whole server's"),
        ("[models.granite-4.0]\nthreads = 1", ":1: quote a name with a dot"),
        ("\n[[models]]\nmodel = 'a'", ":2: give each model a table"),
        ("model = 'a'\n[models.b]", "lists its models"),
        ("served_model_name = 'a'\n[models.a]\n[models.b]", "names each of its models"),
        ("api_key = [7]", ":1: 'api_key' cannot be that"),
        ("api_key = []", "a key is empty"),
        ("\r\n", "is empty"),
        ("port = true", "'port' cannot be True"),
        ("device = 'tpu'", "use one of auto, cpu, cuda, hpu"),
        ("port = 1\nPORT = 2", "sets port a second time"),
        ("port = 1\nhost = here", "line 2"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(config, content, cause):
    with pytest.raises(LoadError, match=rf"hotslot\.toml.*{cause}"):
        read("--config", config(content))


def test_replicas_that_cannot_be_are_refused():
    with pytest.raises(LoadError, match="max-replicas is 2, below the 3"):
        read("--replicas", 3, "--max-replicas", 2)
    with pytest.raises(LoadError, match="needs max-replicas"):
        read("--replicas", 3, "--target-ongoing-requests", 2)
    with pytest.raises(LoadError, match="not a URL"):
        read("--ray-address", "ray://head:10001")


@pytest.mark.parametrize("domain", ["a.example:99999", "a.example:0", "[:::]", "https://a.example"])
def test_a_media_domain_that_no_url_can_have_is_refused(domain):
    assert read("--allowed-media-domains", "a.example:65535", "[::1]").allowed_media_domains
    with pytest.raises(LoadError, match="allowed-media-domains has"):
        read("--allowed-media-domains", domain)


def test_a_bad_variable_is_named():
    with pytest.raises(LoadError, match="HOTSLOT_PROT is not a setting"):
        read(HOTSLOT_PROT="1")
    with pytest.raises(LoadError, match="HOTSLOT_THREADS cannot be '0'"):
        read(HOTSLOT_THREADS="0")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_the_example_configurations_load(path):
    assert resolved_config("--config", path) != resolved_config()


def test_the_help_and_the_manual_list_every_setting(capsys):
    with pytest.raises(SystemExit):
        read("--help")
    help_text, manual = capsys.readouterr().out, (ROOT / "docs/settings.md").read_text()
    for option in OPTIONS:
        flag = "--" + option.name.replace("_", "-")
        assert flag in help_text
        assert f"`{flag}`" in manual


def test_each_setting_is_in_one_group_and_the_help_starts_with_ten(capsys):
    grouped = [name for names in GROUPS.values() for name in names]
    assert sorted(grouped) == sorted(["config", *(option.name for option in OPTIONS)])
    with pytest.raises(SystemExit):
        read("--help")
    sections = capsys.readouterr().out.split("\n\n")
    first = next(section for section in sections if "--model MODEL" in section)
    assert len(re.findall(r"(?m)^  --", first)) == 10
    assert sections[sections.index(first) - 1].startswith("options:")


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("PORT", "70000", "give a whole number from 0 to 65535$"),
        ("THREADS", "0", "give auto, or a whole number from 1 to 1024$"),
        ("MAX_BODY_BYTES", "2GB", "give a whole number of 1 or more, which may end in k"),
        ("GPU_MEMORY_UTILIZATION", "90", "give a number from 0.01 to 1$"),
        ("ENFORCE_EAGER", "maybe", "give true or false$"),
        ("HOST", " ", "give text that is not empty$"),
    ],
)
def test_a_bad_value_is_told_what_would_do(name, value, advice):
    with pytest.raises(LoadError, match=advice):
        read(**{f"HOTSLOT_{name}": value})


@pytest.mark.parametrize("value", ["", "-7", "1.5", "1e99", "9" * 30, "x", "[1]"])
def test_no_bad_value_is_described_in_the_terms_of_types(value):
    for option in OPTIONS:
        try:
            convert_all([("it", option.name, value)])
        except LoadError as error:
            assert option.name == "lora_modules" or "`" not in str(error)  # noqa: PT017


def test_the_command_line_loads_without_torch():
    code = "import sys, app.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("target", ["cpu", "cuda", "gaudi"])
def test_each_image_has_an_example_whose_command_the_manual_gives(target):
    assert f" AS {target}\n" in (ROOT / "Dockerfile").read_text()
    [command] = re.findall("docker run .*", (ROOT / f"configs/{target}.toml").read_text())
    assert f"\n{command}\n" in (ROOT / "docs/hardware.md").read_text()


def test_a_models_table_lies_between_the_files_top_and_the_environment(config):
    text = "max_num_seqs = 1\nmax_waiting = 1\n[models.a]\nmax_num_seqs = 2\n[models.'org/b']"
    a, b = resolved_config("--config", config(text), HOTSLOT_MAX_WAITING="3").models.values()
    assert (a.model, a.max_num_seqs, a.max_waiting) == ("a", 2, 3)
    assert (b.model, b.max_num_seqs) == ("org/b", 1)


def keys_of(*arguments, **environment):
    return read_keys(read(*arguments, **environment), ConfigFiles())


def test_keys_come_from_flags_the_environment_and_a_file(config):
    keys = keys_of("--api-key", "k1, k2", "--api-key-file", config(f"# Ours\nana {SECRET}"))
    assert [key.name for key in keys] == ["key-1", "key-2", "ana"]
    assert keys_of(HOTSLOT_API_KEY="k1,k2") == keys_of("--api-key", "k1", "k2") == keys[:2]
    assert keys_of("--api-key", "k1", "--api-key", "k2") == keys[:2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# None", "holds no key"),
        (f"a {SECRET}\nb {SECRET}", ":2: this key was given before"),
        (f"ana '{SECRET}'", ":1: .*quotes"),
        *((f"\n{line}", ":2: give a name") for line in ("ana", SECRET, f"ana: {SECRET}")),
        *((f"{SECRET} {remark}", ":1: give a name") for remark in ("ana", "production-frontend")),
    ],
)
def test_a_bad_file_of_keys_is_refused_without_showing_one(config, text, cause):
    with pytest.raises(LoadError, match=cause) as raised:
        keys_of("--api-key-file", config(text))
    assert SECRET not in str(raised.value).rpartition("hotslot.toml")[2]


@pytest.mark.parametrize("name", ["HOTSLOT_API_KEY", "HOTSLOT_API_KEY_FILE"])
def test_a_secret_that_came_out_empty_does_not_open_the_server(name):
    with pytest.raises(LoadError, match=name):
        resolved_config(**{name: ""})


@pytest.mark.parametrize(("host", "is_loopback"), [("localhost", True), ("0.0.0.0", False)])
def test_which_addresses_call_for_a_key(host, is_loopback):
    assert Listener(Settings(host=host, port=0), None).is_loopback == is_loopback


def test_the_monitoring_page_gives_each_metric_once():
    source = "".join(path.read_text() for path in ROOT.glob("app/http/*metrics.py"))
    names = re.findall(r'(?:gauge, |counter, |Family, |_histogram\(|_counter\()\s*"(\w+)"', source)
    page = (ROOT / "docs/monitoring.md").read_text()
    section = page.partition("## Metrics")[2].partition("\n## ")[0]
    listed = re.findall(
        r"`(\w+?)(?:_total|_seconds)?[`{]", " ".join(re.findall(r"(?m)^\| `.*? \|", section))
    )
    assert sorted(listed) == sorted(names)


def test_keys_follow_their_file_though_it_comes_late_or_the_config_is_broken(config, tmp_path):
    def names_after_a_failed_reload():
        with pytest.raises(LoadError):
            live.read_again()
        return [key.name for key in live.keys]

    file = config("api_key = 'old'")
    flags = build_parser().parse_args(["serve", "--config", str(file)])
    live = LiveConfig(partial(resolve_config, flags, {}))
    config(f"api_key_file = '{tmp_path}/keys'")
    assert names_after_a_failed_reload() == ["key-1"]
    (tmp_path / "keys").write_text(f"ana {SECRET}")
    assert live.files._changes()
    config("broken")
    assert names_after_a_failed_reload() == ["ana"]
    config("port = 1")
    assert names_after_a_failed_reload() == ["ana"]
