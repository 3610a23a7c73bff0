"""Templates that show less than a whole call, or refuse some conversations."""

import copy

import pytest

from llm.frontend.request import Chat, Constraint, Message, Tool, ToolCall
from tests.support.replies import QUESTION, Frontend, MaskedError, answering, frontend
from tests.support.schemas import CITY
from tests.support.templates import ALWAYS_THINKS, HARMONY, SHAPES, TAGGED_OSLO

TOOLS = [Tool("get_weather", "Tells the weather.", CITY)]
OSLO = ("get_weather", {"city": "Oslo"})
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LISTS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
ALTERNATES = (
    "{% for m in messages %}{% if m.role != ('assistant' if loop.index0 % 2 else 'user') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
)
RESULT = Message("tool", "Cold.", tool_call_id="call00000")


def prompt_of(template, *messages, tools=TOOLS, front=None, **variables):
    front = front or frontend()
    job = front.job(template, tools, messages, variables)
    return front.tokenizer.decode(job.prompt.tolist())


def turns(prompt):
    return [
        tuple(turn.split("<|im_end|>")[0].split("\n", 1))
        for turn in prompt.split("<|im_start|>")[1:-1]
    ]


def declaring(**tool_calls):
    tokenizer = copy.deepcopy(frontend(has_markers=False).tokenizer)
    tokenizer.response_template = {"fields": {"tool_calls": tool_calls}}
    return Frontend(tokenizer)


@pytest.mark.parametrize(
    ("front", "instruction", "reply"),
    [
        (frontend, "", '<|tool_call_start|>[get_weather(city="Oslo")]<|tool_call_end|>'),
        (frontend, "Use <tool_call>.", TAGGED_OSLO),
        (
            lambda: frontend(has_markers=False),
            "Use <|tool_call|>.",
            '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]',
        ),
        (
            lambda: declaring(open="<do>", close="</do>", content="python-call-list"),
            "",
            '<do>[get_weather(city="Oslo")]</do>',
        ),
        (
            lambda: declaring(open="<do>", close="</do>", content="json", repeats=True),
            "",
            '<do>{"name": "get_weather", "arguments": {"city": "Oslo"}}</do>',
        ),
        (
            lambda: frontend(has_markers=False),
            "{# <|tool_calls_section_begin|> #}",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
            '<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>'
            "<|tool_calls_section_end|>",
        ),
    ],
    ids=[
        "vocabulary",
        "tagged_prompt",
        "list_prompt",
        "declared_python",
        "declared_json",
        "source",
    ],
)
def test_a_template_that_writes_no_calls_keeps_its_tool_prompt(front, instruction, reply):
    front, template = front(), instruction + LISTS_TOOLS + TURNS
    assert front.follow(template, reply, TOOLS).parsed_calls == [OSLO]
    job = front.job(template, TOOLS, [QUESTION, answering(OSLO), RESULT])
    prompt = front.tokenizer.decode(job.prompt.tolist())
    assert prompt.removeprefix(instruction).startswith('[{"type": "function"')
    assert turns(prompt) == [("user", QUESTION.content), ("assistant", reply), ("tool", "Cold.")]
    assert job.prompt.tolist() == front.vocabulary.encode(prompt)  # The markers are tokens.


def test_a_template_that_lists_no_tools_is_told_them_in_its_own_syntax():
    template = SHAPES["xml"].partition("{% endif %}")[2]
    prompt = prompt_of(template, QUESTION)
    assert "Tells the weather." in prompt
    assert "<function=tool_name>\n<parameter=key>\nvalue\n</parameter>" in prompt
    reply = frontend().written(template, TOOLS, answering(OSLO))
    assert frontend().follow(template, reply, TOOLS).parsed_calls == [OSLO]


@pytest.mark.parametrize(
    "template",
    [
        SHAPES["xml"].replace("{{ v if v is string else v | tojson }}", "{{ v | e }}"),
        SHAPES["xml"].replace("parameter=", "").replace("</parameter>", "</{{ k }}>"),
    ],
    ids=["escapes_values", "closes_by_key"],
)
def test_a_syntax_that_would_be_misread_is_not_used(template):
    front = frontend()  # Its vocabulary has the tokens of other syntaxes.
    assert "You can call these tools" in prompt_of(template, QUESTION, front=front)
    assert front.follow(template, TAGGED_OSLO, TOOLS).parsed_calls == [OSLO]


@pytest.mark.parametrize("value", ['"{{ v }}"', "{{ v }}"], ids=["all_quoted", "none_quoted"])
def test_careless_python_is_still_python(value):
    template = SHAPES["bare_python"].replace("{{ ([v] | string)[1:-1] }}", value)
    tools = [Tool("f", "", {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})]
    replies = ["[f(s='a\\n\\x41\\d', n=7)]", *(['[f(s="a\\nA\\\\d", n="7")]'] * ('"' in value))]
    for reply in replies:
        meaning = frontend().follow(template, reply, tools)
        assert meaning.parsed_calls == [("f", {"s": "a\nA\\d", "n": 7})]


def test_a_call_may_skip_the_reasoning_that_the_prompt_opened():
    at_once = frontend().follow(ALWAYS_THINKS, TAGGED_OSLO, TOOLS)
    assert (at_once.reasoning, at_once.parsed_calls) == ("", [OSLO])
    mentioned = frontend().follow(ALWAYS_THINKS, "No <tool_call> then.</think>Hi", TOOLS)
    assert (mentioned.reasoning, mentioned.text) == ("No <tool_call> then.", "Hi")


def test_reasoning_that_the_prompt_closed_reopens_only_in_a_free_reply():
    template, reply = ALWAYS_THINKS.replace("<think>\n", "<think></think>"), "<think>Hm.</think>a"
    assert frontend().follow(template, reply).reasoning == "Hm."
    with pytest.raises(MaskedError):
        frontend().follow(template, reply, constraint=Constraint("regex", "a", "regex"))


def test_space_after_a_call_does_not_force_another():
    assert frontend().follow(ALWAYS_THINKS, f"{TAGGED_OSLO}\n", TOOLS).parsed_calls == [OSLO]


@pytest.mark.parametrize(
    "pair", [("<x:think>", "</x:think>"), ("<|START_THINKING|>", "<|END_THINKING|>")], ids=str
)
def test_reasoning_that_a_template_only_mentions_is_found(pair):
    meaning = frontend().follow(f"{{# {''.join(pair)} #}}{TURNS}", f"{pair[0]}Hm.{pair[1]}Hi")
    assert (meaning.reasoning, meaning.text) == ("Hm.", "Hi")


def test_an_answers_tags_that_a_template_only_mentions_are_dropped():
    template = "{# <think></think> <response></response> #}" + TURNS
    assert frontend().follow(template, "<think>a</think><response>Hi</response>").text == "Hi"


def test_the_thinking_switch_reaches_a_template_under_its_other_name():
    template = "{{ 'on' if thinking else 'off' }}" + TURNS
    assert prompt_of(template, QUESTION, tools=(), enable_thinking=True).startswith("on")
    assert prompt_of(template, QUESTION, tools=(), enable_thinking=False).startswith("off")


def test_roles_that_must_alternate_are_joined():
    messages = [
        Message("system", "Be brief."),
        QUESTION,
        answering(OSLO),
        RESULT,
        Message("user", "And?"),
    ]
    first, _, last = turns(prompt_of(ALTERNATES + TURNS, *messages))
    assert first[1].startswith("Be brief.")
    assert first[1].endswith(QUESTION.content)
    assert last == ("user", "<tool_response>\nCold.\n</tool_response>\n\nAnd?")


@pytest.mark.parametrize(
    "fault",
    [
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No') }}{% endfor %}",
        "{% set messages = messages[:1] + messages[1:]"
        " | rejectattr('role', 'eq', 'system') | list %}",
    ],
    ids=["refuses", "drops"],
)
def test_a_later_system_message_reaches_the_model(fault):
    roles = ("system", "developer", "user", "assistant", "system", "user")
    messages = [Message(role, str(index)) for index, role in enumerate(roles)]
    assert turns(prompt_of(fault + TURNS, *messages, tools=())) == [
        *(("system", "0\n\n1"), ("user", "2"), ("assistant", "3")),
        *(("user", "4"), ("user", "5")),
    ]


def test_a_template_of_one_call_a_message_gets_each_before_its_result():
    calls = answering(OSLO, ("get_weather", {"city": "Rome"}))
    prompt = prompt_of(
        HARMONY, QUESTION, calls, Message("tool", "Warm.", tool_call_id="call00001"), RESULT
    )
    places = [prompt.index(word) for word in ("Oslo", "Cold.", "Rome", "Warm.")]
    assert places == sorted(places)


def test_a_call_that_was_cut_off_does_not_spoil_later_turns():
    broken = Message("assistant", "", tool_calls=(ToolCall("1", "get_weather", '{"city": "Os'),))
    assert '{"city": "Os' in prompt_of(SHAPES["xml"], QUESTION, broken, RESULT)


def test_a_template_that_needs_every_description_takes_a_loose_schema():
    needs = (
        "{% for tool in tools %}{% for p in tool.function.parameters.properties.values() %}"
        "{{ p.type + p.description }};{% endfor %}{% endfor %}"
    )
    loose = Tool("f", None, {"properties": {"a": {"type": ["null", "integer"]}, "b": True}})
    assert prompt_of(needs + SHAPES["xml"], QUESTION, tools=[loose]).startswith("integer;string;")
    assert turns(prompt_of(needs + SHAPES["xml"], QUESTION, tools=())) == [
        ("user", QUESTION.content)
    ]


def test_the_log_shows_what_was_learnt():
    learnt = frontend().encoder.template_for(Chat((), template=SHAPES["quote_token"]))
    assert str(learnt) == (
        'tool calls <|tool_call>call:tool_name{key:<|"|>value<|"|>}<tool_call|>; '
        "reasoning in <|channel>thought"
    )
