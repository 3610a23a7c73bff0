"""Stock coding agents, each against a server of its own whose cache starts empty."""

import json
import shutil
import sys
from contextlib import ExitStack

import pytest

from tests.clients.agents.isolated import API_KEY, URL, IsolatedServer
from tests.clients.installs import HERE, install_coding_agents
from tests.support.models import GRANITE, folder_of, make_checkpoint

pytestmark = pytest.mark.clients

NAME = "local-model"
TASK = "Which code opens the cellar door?"
RESULT = "The cellar door opens with 4711."
ANSWER = "It is 4711."
MCP_SERVER = [sys.executable, str(HERE / "agents/mcp_server.py")]
# An agent's side requests, such as for a title, are shorter than this. Its turns are far longer.
SHORTEST_TURN = 2000


@pytest.fixture(scope="module")
def packages():
    return install_coding_agents() / "node_modules"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Has granite's tokenizer and template, and weights small enough to read long prompts fast."""
    folder, granite = tmp_path_factory.mktemp("model"), folder_of(GRANITE)
    config = json.loads((granite / "config.json").read_text())
    tokens = {key: config[key] for key in ("vocab_size", "eos_token_id")}
    make_checkpoint(folder, max_position_embeddings=65536, **tokens)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(granite / name, folder / name)
    return folder


@pytest.fixture
def serve(model, tmp_path):
    with ExitStack() as servers:
        yield lambda replies, *flags: servers.enter_context(
            IsolatedServer(model, tmp_path, replies, "--served-model-name", NAME, "*", *flags)
        )


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def check_round_trip(server, agent, turns=2):
    """Checks that the agent printed the answer, and that its last turn came from the cache."""
    assert agent.returncode == 0, agent.stdout + agent.stderr + server.log
    assert ANSWER in agent.stdout, agent.stdout + agent.stderr + server.log
    assert "Traceback" not in server.log
    assert {each["status"] for each in server.requests if "model" in each} == {200}
    long = [each for each in server.requests if each.get("prompt_tokens", 0) > SHORTEST_TURN]
    assert len(long) == turns, server.log
    cached, prompt = long[-1]["cached_tokens"], long[-1]["prompt_tokens"]
    print(f"{cached} of the last turn's {prompt} prompt tokens were cached: {cached / prompt:.1%}")
    assert long[0]["cached_tokens"] < 0.05 * prompt
    assert cached >= 0.95 * prompt


@pytest.fixture
def codex(packages, home, project):
    def codex(server, *flags, name=NAME):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f"""
            model = "{name}"
            model_provider = "hotslot"

            [model_providers.hotslot]
            name = "hotslot"
            base_url = "{URL}/v1"
            env_key = "HOTSLOT_API_KEY"

            [mcp_servers.doors]
            command = {json.dumps(MCP_SERVER[0])}
            args = {json.dumps(MCP_SERVER[1:])}
        """)
        command = [packages / ".bin/codex", "exec", "--skip-git-repo-check", *flags, TASK]
        return server.run(command, home, project, {"HOTSLOT_API_KEY": API_KEY})

    return codex


DOOR_CALL = call("mcp__doors__door_code", door="cellar")


def test_codex_calls_an_mcp_tool(serve, codex):
    server = serve({TASK: DOOR_CALL, RESULT: ANSWER})
    check_round_trip(server, codex(server))


# Codex offers its other types of tool only to the models that it knows by name.


def test_codex_applies_a_patch_that_its_grammar_has_corrected(serve, codex, project):
    """The model wants to end with `End Diff`, where the grammar allows only `End Patch`."""
    patch = '*** Begin Patch\n*** Add File: code.txt\n+"4711"\n*** End Diff'
    server = serve({TASK: call("apply_patch", input=patch), "A code.txt": ANSWER})
    check_round_trip(server, codex(server, "--sandbox", "workspace-write", name="gpt-5.5"))
    assert (project / "code.txt").read_text() == '"4711"\n'


def test_codex_searches_for_an_mcp_tool_and_calls_it(serve, codex):
    search = call("tool_search", query="door code")
    replies = {TASK: search, "You can now call: mcp__doors__door_code": DOOR_CALL, RESULT: ANSWER}
    server = serve(replies)
    check_round_trip(server, codex(server, name="gpt-5.5"), turns=3)


def test_codex_runs_code_through_additional_tools(serve, codex):
    code = 'text(await tools.mcp__doors__door_code({door: "cellar"}))'
    server = serve({TASK: call("functions__exec", input=code), RESULT: ANSWER})
    check_round_trip(server, codex(server, name="gpt-6-sol"))


def test_codex_recognizes_a_full_context(serve, codex):
    agent = codex(serve({}, "--max-model-len", "2048"))
    assert "ran out of room in the model's context window" in agent.stderr


def test_opencode_reads_a_file(serve, packages, home, project):
    (project / "doors.txt").write_text(RESULT)
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{URL}/v1", "apiKey": "{env:HOTSLOT_API_KEY}"},
        "models": {NAME: {"limit": {"context": 65536, "output": 8192}}},
    }
    config = {"model": f"hotslot/{NAME}", "provider": {"hotslot": provider}}
    (project / "opencode.json").write_text(json.dumps(config))
    server = serve({TASK: call("read", filePath=str(project / "doors.txt")), RESULT: ANSWER})
    # The package's install script, which is not run, would only link its binary.
    command = [min(packages.glob("opencode-linux-*/bin/opencode")), "run", TASK]
    check_round_trip(server, server.run(command, home, project, {"HOTSLOT_API_KEY": API_KEY}))


def test_claude_code_reads_a_file(serve, packages, home, project):
    (project / "doors.txt").write_text(RESULT)
    server = serve({TASK: call("Read", file_path=str(project / "doors.txt")), RESULT: ANSWER})
    command = [min(packages.glob("@anthropic-ai/claude-code-linux-*/claude")), "--print", TASK]
    variables = {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": API_KEY}
    check_round_trip(server, server.run(command, home, project, variables))
