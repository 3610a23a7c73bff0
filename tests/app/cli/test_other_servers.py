"""Command lines that were written for vLLM, llama.cpp or LightLLM."""

import logging
import re
import shlex
from pathlib import Path

import pytest

from app.cli.commands import build_parser
from app.cli.other_servers.rules import Alias, Refused, Unneeded
from app.cli.other_servers.table import HF_FILE, KV_UNIFIED, RULES
from app.config.settings import OPTIONS, Settings
from app.config.sources import canonical, read_flags
from llm.errors import LoadError
from llm.settings import GenerationOverrides
from tests.support.settings import resolved_config

PARSER = build_parser()
DOCS = Path(__file__).parents[3] / "docs"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


def read(line, **environment):
    return resolved_config(*shlex.split(line), **environment).settings


@pytest.fixture
def refusal(capsys):
    def refuse(line, command="serve"):
        with pytest.raises(SystemExit) as raised:
            PARSER.parse_args([command, *shlex.split(line)])
        assert raised.value.code == 2
        return capsys.readouterr().err

    return refuse


# The arguments of command lines in the two servers' own documentation.
DOCUMENTED_STARTS = {
    # vLLM
    "NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123": Settings(
        model="NousResearch/Meta-Llama-3-8B-Instruct", api_key=("token-abc123",)
    ),
    f"{LLAMA} --enable-auto-tool-choice --tool-call-parser llama3_json "
    "--chat-template examples/tool_chat_template_llama3.1_json.jinja": Settings(
        model=LLAMA, chat_template="examples/tool_chat_template_llama3.1_json.jinja"
    ),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B --reasoning-parser deepseek_r1": Settings(
        model="deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
    ),
    "Qwen/Qwen3-8B --reasoning-parser qwen3 "
    """--default-chat-template-kwargs '{"enable_thinking": false}'""": Settings(
        model="Qwen/Qwen3-8B", default_chat_template_kwargs={"enable_thinking": False}
    ),
    "meta-llama/Llama-3.2-3B-Instruct --enable-lora "
    "--lora-modules sql-lora=jeeejeee/llama32-3b-text2sql-spider": Settings(
        model="meta-llama/Llama-3.2-3B-Instruct",
        lora_modules={"sql-lora": "jeeejeee/llama32-3b-text2sql-spider"},
    ),
    "mistralai/Mistral-7B-Instruct-v0.3 --trust-remote-code --enable-chunked-prefill "
    "--max-num-batched-tokens 1024": Settings(
        model="mistralai/Mistral-7B-Instruct-v0.3", max_num_batched_tokens=1024
    ),
    # These flags are right. Loading then refuses to split OPT, which has no family here.
    "facebook/opt-13b --tensor-parallel-size 4": Settings(
        model="facebook/opt-13b", tensor_parallel_size=4
    ),
    # llama.cpp
    "-m models/7B/ggml-model.gguf -c 2048": Settings(
        model="models/7B/ggml-model.gguf", max_model_len=2048
    ),
    "-m models/7B/ggml-model.gguf -c 512 --host 0.0.0.0 --port 8080 --n-gpu-layers 99": Settings(
        model="models/7B/ggml-model.gguf", max_model_len=512, host="0.0.0.0", port=8080
    ),
    "-m model.gguf -c 16384 -np 4": Settings(
        model="model.gguf", max_model_len=4096, max_num_seqs=4
    ),
    "-m model.gguf -md draft.gguf": Settings(model="model.gguf", draft_model="draft.gguf"),
    "--jinja -fa -hf bartowski/Qwen2.5-7B-Instruct-GGUF:Q4_K_M": Settings(
        model="bartowski/Qwen2.5-7B-Instruct-GGUF:Q4_K_M"
    ),
    "--jinja -fa -hf bartowski/firefunction-v2-GGUF -hff firefunction-v2-IQ1_M.gguf "
    "--chat-template-file models/templates/fireworks-ai-llama-3-firefunction-v2.jinja": Settings(
        model="bartowski/firefunction-v2-GGUF:firefunction-v2-IQ1_M.gguf",
        chat_template="models/templates/fireworks-ai-llama-3-firefunction-v2.jinja",
    ),
    "-hf ggml-org/gemma-3-4b-it-GGUF --no-mmproj-offload": Settings(
        model="ggml-org/gemma-3-4b-it-GGUF"
    ),
}
# Each has what the message must say, and the line once its advice has been followed.
DOCUMENTED_REFUSALS = [
    # vLLM
    (
        "gpt2 --tensor-parallel-size 4 --pipeline-parallel-size 2",
        ["--pipeline-parallel-size is not supported. Use `--tensor-parallel-size`"],
        "gpt2 --tensor-parallel-size 8",
    ),
    (
        "/models/m --tensor-parallel-size 8 --pipeline-parallel-size 2 "
        "--distributed-executor-backend ray",
        ["--pipeline-parallel-size is not", "--distributed-executor-backend is not", "--replicas"],
        "/models/m --tensor-parallel-size 8 --replicas 2",
    ),
    (
        "./tinyllama-1.1b-chat-v1.0.Q4_K_M.gguf --tokenizer TinyLlama/TinyLlama-1.1B-Chat-v1.0",
        ["--tokenizer is not supported. Leave it out"],
        "./tinyllama-1.1b-chat-v1.0.Q4_K_M.gguf",
    ),
    # llama.cpp
    (
        "-m model.gguf --embedding --pooling cls -ub 8192",
        ["--embedding is not", "original Hugging Face id", "--pooling is not"],
        "-m sentence-transformers/all-MiniLM-L6-v2 -ub 8192",
    ),
    (
        "-m model.gguf --grammar-file grammar.gbnf",
        ["--grammar-file is not supported. Leave it out, and send `grammar`"],
        "-m model.gguf",
    ),
    (
        "-m gemma-3-4b-it-Q4_K_M.gguf --mmproj mmproj-gemma-3-4b-it-Q4_K_M.gguf",
        ["--mmproj is not supported. Leave it out, and keep the file in the model's folder"],
        "-m gemma-3-4b-it-Q4_K_M.gguf",
    ),
]


@pytest.mark.parametrize("line", DOCUMENTED_STARTS)
def test_a_documented_line_gives_the_right_settings(line):
    assert read(line) == DOCUMENTED_STARTS[line]


@pytest.mark.parametrize(("line", "parts", "mended"), DOCUMENTED_REFUSALS)
def test_a_documented_line_gets_one_message_that_is_enough(refusal, line, parts, mended):
    message = refusal(line)
    assert [part for part in parts if part not in message] == []
    assert read(mended).model in mended


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("-c 0 -np -1 -t -1 -n -1 -ngl -1 -s -1", {}),
        ("-c 0 -np 4", {"max_num_seqs": 4}),
        ("-np 4 --ctx-size=8K", {"max_model_len": 2048, "max_num_seqs": 4}),
        ("-c 8192 -np 4 -kvu", {"max_model_len": 8192, "max_num_seqs": 4}),
        ("-c 8192 --max-num-seqs 4", {"max_model_len": 8192, "max_num_seqs": 4}),
        ("--max-model-len 8192 -np 4", {"max_model_len": 8192, "max_num_seqs": 4}),
        ("-c 1024 -c 2048", {"max_model_len": 2048}),
        ("-ngl 0 -ngl 99", {}),
        ("--max-model-len auto", {}),
        ("--max_model_len=-1", {}),
        ("--max-model-len 32k", {"max_model_len": 32000}),
        (
            "--model m -tp=2 --dtype=Half",
            {"model": "m", "tensor_parallel_size": 2, "dtype": "bfloat16"},
        ),
        ("--dtype float32 -q int8", {"dtype": "float32", "quantization": "int8"}),
        ("--quantization awq --enable_prefix_caching -pp 1", {}),
        ("--gpu_memory_utilization .9", {"gpu_memory_utilization": 0.9}),
        ("""--allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
        ("-hf o/r:Q8_0 --hf-file f.gguf", {"model": "o/r:f.gguf"}),
        ("--alias a,b", {"served_model_name": ("a", "b")}),
        ("-ngl 0 -ctk q8_0 -ctv q8_0", {"device": "cpu", "kv_cache_dtype": "int8"}),
        (
            "--temp .6 --top-k 20 --min-p 0",
            {"override_generation_config": GenerationOverrides(temperature=0.6, top_k=20, min_p=0)},
        ),
        (
            """--chat-template-kwargs '{"a": 1}' --reasoning off""",
            {"default_chat_template_kwargs": {"a": 1, "enable_thinking": False}},
        ),
        # No flag takes the model for its value, and no value is taken for the model.
        ("-fa m", {"model": "m"}),
        ("-fa on m", {"model": "m"}),
        ("--tool-call-parser hermes", {}),
        ("--api-key k --jinja m", {"model": "m", "api_key": ("k",)}),
        ("--api-key k -t 2 m", {"model": "m", "api_key": ("k",), "threads": 2}),
    ],
)
def test_what_a_flag_means(line, settings):
    assert read(line) == Settings(**settings)


def test_an_alias_beats_the_environment_even_when_it_asks_for_the_default():
    settings = read("-c 0 -t 3", HOTSLOT_MAX_MODEL_LEN="64", HOTSLOT_THREADS="1")
    assert settings == Settings(threads=3)


def test_an_alias_and_its_setting_cannot_both_be_given():
    with pytest.raises(LoadError, match="-c sets max-model-len a second time"):
        read("-c 64 --max-model-len 128")


@pytest.mark.parametrize("model", [LLAMA, "./model", "Model.GGUF", "folder"])
def test_a_path_or_a_repository_after_the_keys_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    with pytest.raises(LoadError, match="put MODEL before it"):
        read(f"--api-key secret {model}")
    assert read(f"m --api-key secret {model}").api_key == ("secret", model)
    assert read(f"--api-key secret {model}", HOTSLOT_MODEL="m").api_key == ("secret", model)
    assert read("--api-key secret ab/c+9==").api_key == ("secret", "ab/c+9==")


def test_a_flag_without_a_command_is_pointed_to_serve(refusal):
    assert "use hotslot serve MODEL" in refusal("m.gguf", command="-m")


def test_all_problems_are_reported_at_once_and_without_their_values(refusal):
    line = "--max-modl-len 9 m --api-kye=SECRET --hf-token SECRET --keey -SECRETSECRET -zz --temp 9"
    heading, *problems = refusal(line).splitlines()
    assert heading == "hotslot: 6 flags need a change:"
    assert [each.split()[0] for each in problems] == re.findall(r"(?<!\S)-[a-z-]+(?![A-Z])", line)
    assert problems[0].endswith("Did you mean --max-model-len?")
    assert problems[1].endswith("Did you mean --api-key?")
    assert problems[5].endswith("temperature must be a number from 0 to 2.")
    assert "SECRET" not in "".join(problems)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-c", "-c needs a value."),
        ("-c -np 2", "-c needs a value."),
        ("-c big", "-c cannot be 'big': give auto, or a whole number from 2"),
        ("--jinja=no", "--jinja takes no value."),
        ("--enable-prefix-caching false", "--enable-prefix-caching takes no value."),
        ("--no-enable-lora", "Leave it out"),
        ("--ssl-cert-reqs 2", "put a reverse proxy in front"),
        ("--runner pooling", "files say whether it embeds"),
        ("--temp nan", "temperature must be a number"),
        ("--reasoning maybe", "--reasoning takes one of on, off, auto."),
        ("--hf o/r", "Did you mean -hf?"),
        ("-port 1", "Did you mean --port?"),
        ("--gpu-mem 0.5", "Did you mean --gpu-memory-utilization?"),
        ("-hff f.gguf", "-hff needs -hf"),
        ("-m a -hf b", "-m and -hf both stand for --model"),
        ("-ctk q8_0 -ctv f16", "-ctk and -ctv both stand for --kv-cache-dtype"),
        ("-ctk q4_0", "Use `q8_0`"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype fp8 is not supported"),
        ("--limit-mm-per-prompt.image 2", "--language-model-only"),
        ("--override-generation-config.top_k 2", "one whole JSON object"),
    ],
)
def test_one_problem_is_one_line(refusal, line, message):
    [said] = refusal(line).splitlines()
    assert message in said


def test_the_log_has_one_line_for_ignored_flags_and_a_warning_for_each_difference(caplog):
    line = "serve --jinja --enable-auto-tool-choice --tool-call-parser x --dtype half -c 64 -np 2"
    with caplog.at_level(logging.INFO):
        PARSER.parse_args(line.split()).translation.log_notes()
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING", "WARNING"]
    ignored, dtype, context = caplog.messages
    assert re.search("--jinja: .* --enable-auto-tool-choice, --tool-call-parser: ", ignored)
    assert "no float16" in dtype
    assert "a request has 32 tokens" in context


@pytest.mark.parametrize("command", ["check", "batch -iin -o out"])
def test_the_other_commands_that_load_a_model_take_the_same_flags(command, refusal):
    flags = PARSER.parse_args(f"{command} -m m -t 2 --jinja".split())
    assert read_flags(flags) == {"model": "m", "threads": 2}
    assert "--lora-modules" in refusal("--lora a.gguf", command.split()[0])


def test_help_is_shown_whatever_else_is_wrong(capsys):
    with pytest.raises(SystemExit) as raised:
        PARSER.parse_args(["serve", "--bogus", "--help"])
    assert raised.value.code == 0
    assert "--max-model-len" in capsys.readouterr().out


@pytest.mark.parametrize("server", RULES)
def test_every_rule_is_reached_and_does_what_its_kind_says(server, refusal):
    own = {f"--{canonical(name)}" for o in OPTIONS for name in (o.name, *o.other_names)}
    samples = {"JSON": "{}", "-q": "int8", "--top-p": "1", "--min-p": "1", "--mem_fraction": "1"}
    for rule in RULES[server]:
        # A rule for any value would hide one of hotslot's own flags.
        assert rule.listed_values or not own & set(map(canonical, rule.flags))
        sample = samples.get(rule.value) or samples.get(rule.flags[0], "2")
        values = rule.listed_values or [sample if rule.value else ""]
        for line in (f"{flag} {value}" for flag in rule.flags for value in values):
            if isinstance(rule, Refused):
                assert rule.advice in refusal(line)
                continue
            if getattr(rule, "setting", None) in (HF_FILE, KV_UNIFIED):
                continue
            flags = PARSER.parse_args(["serve", *line.split()])
            if isinstance(rule, Unneeded):
                assert (read_flags(flags), list(flags.translation.ignored)) == ({}, [rule.reason])
            else:
                assert list(read_flags(flags)) == [rule.setting]


def meaning(rule):
    if not isinstance(rule, Alias):
        return rule.reason if isinstance(rule, Unneeded) else rule.advice
    if rule.setting == HF_FILE:
        return "`--model REPO:FILE`"
    if rule.setting == KV_UNIFIED:
        return "Keeps `-c` from being divided among the slots"
    value = rule.to or rule.value
    if rule.key:
        value = f"""'{{"{rule.key}": {value}}}'"""
    flag = f"--{canonical(rule.setting)} {value}".removesuffix(" true")
    return f"`{flag}`. {rule.caveat}" if rule.caveat else f"`{flag}`"


def manual_table(server, kind):
    heading = {Alias: "The same as", Unneeded: "Why it is not needed", Refused: "What to do"}[kind]
    rows = {}  # Rules that mean the same share a row.
    for rule in (rule for rule in RULES[server] if isinstance(rule, kind)):
        flags = ", ".join(f"`{flag}`" for flag in rule.flags)
        if rule.needs_value and rule.listed_values:
            values = ", ".join(f"`{value}`" for value in rule.listed_values)
            flags += f" with {' or '.join(values.rsplit(', ', 1))}"
        rows.setdefault(meaning(rule), []).append(flags)
    lines = [f"| {server} | {heading} |", "|---|---|"]
    for text, groups in rows.items():
        separator = "; " if any(" with " in group for group in groups) else ", "
        lines.append(f"| {separator.join(groups)} | {text} |")
    return "\n".join(lines)


@pytest.mark.parametrize("kind", [Alias, Unneeded, Refused])
@pytest.mark.parametrize("server", RULES)
def test_the_manual_has_the_same_tables(server, kind):
    page = (DOCS / ("llama-cpp.md" if server == "llama.cpp" else "vllm.md")).read_text()
    table = manual_table(server, kind)
    assert table in page.strip().split("\n\n"), f"the manual needs this table:\n{table}"


@pytest.mark.parametrize("page", ["settings.md", "vllm.md", "llama-cpp.md"])
def test_the_manual_names_no_flag_that_is_unknown(page):
    known = {f"--{canonical(name)}" for o in OPTIONS for name in (o.name, *o.other_names)}
    known |= {canonical(flag) for rules in RULES.values() for rule in rules for flag in rule.flags}
    known |= {"--config", "--no-enforce-eager", "--flag", "--max-modl-len"}  # Two are examples.
    named = re.findall(r"`(--[\w-]+)", (DOCS / page).read_text())
    assert set(map(canonical, named)) - known == set()
