"""Each form that data sets store a chat in. What trains is «between these marks»."""

import copy
import json

import numpy as np
import pytest

from tests.support.chats import (
    DEEPSEEK,
    LLAMA3,
    MISTRAL,
    PLAIN,
    QWEN2,
    QWEN3,
    TURNS,
    calls,
    chat,
    marked,
    says,
)

(ASK,) = chat("a")
PORT = {"port": "Åby"}
TEXT = json.dumps(PORT)
TIDE = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": TIDE}
RESULT = {"role": "tool", "content": "high"}


def text(*texts):
    return [{"type": "text", "text": each} for each in texts]


def one(row, template=QWEN2, **options):
    (document,) = marked([row], chat_template=template, **options)
    return document


@pytest.mark.parametrize(
    "messages",
    [
        [calls("tide", PORT), RESULT],
        [calls("tide", TEXT), RESULT],
        [calls("tide", {"coin": None, **PORT}, reasoning=None, weight=float("nan")), RESULT],
        [says("", tool_calls=[{"name": "tide", "arguments": TEXT, "function": None}]), RESULT],
        [says("", tool_calls=json.dumps(calls("tide", PORT)["tool_calls"])), RESULT],
        [says("", tool_calls=np.array(calls("tide", PORT)["tool_calls"])), RESULT],
        [
            says(None, function_call={"name": "tide", "arguments": TEXT}),
            {"role": "function", "name": "tide", "content": text("hi", "gh")},
        ],
        [
            {"type": "function_call", "call_id": "c", "name": "tide", "arguments": TEXT},
            {"type": "function_call_output", "call_id": "c", "output": "high"},
        ],
    ],
)
def test_every_form_of_a_call_is_the_same_call(messages):
    row = [ASK, *messages, says("b", tool_calls=[], function_call={"name": None})]
    before = copy.deepcopy(row)
    assert one(row) == '[user:a]:[assistant:«tide({"port": "Åby"})]»:[results:(high)]:' + (
        "[assistant:«b]»:"
    )
    assert '«tide({"port": "Åby"})<file_sep>»:[tool:"high"]:[assistant:«b]»' in one(row, LLAMA3)
    assert one(row, MISTRAL) == 'Q a A« tide({"port": "Åby"})]»(high)« b]»'
    assert '«tide{"port": "Åby"}]»' in one(row, DEEPSEEK, quick=True)
    assert repr(row) == repr(before)


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [TOOL]},
        {"tools": json.dumps([TOOL])},
        {"tools": [json.dumps(TOOL)]},
        {"tools": [{"type": "function", **TIDE}]},
        {"tools": None, "functions": [TIDE]},
        {"chat_template_kwargs": {"tools": [TOOL]}},
        {"tools": [TOOL | {"function": TIDE | {"strict": None}}]},
    ],
)
def test_every_form_of_tools_is_the_same_tools(columns):
    row, expected = {"messages": chat("a", "b"), **columns}, "[user:a]:[assistant:«b]»:"
    assert one(row) == one(row, tools=[{"name": "another"}]) == json.dumps(TOOL) + expected
    assert one(chat("a", "b"), tools=json.dumps([TOOL])) == one(row)


def test_flat_tools_are_nested_for_a_template_that_needs_it():
    assert one(chat("a", "b"), MISTRAL, tools=[TIDE]) == "tide;Q a A« b]»"


def test_a_null_stays_where_it_is_meant():
    nulls = {"port": None, "at": {"day": None}, "coin": None}
    assert 'tide({"at": {}})' in one([ASK, calls("tide", nulls)])
    assert json.dumps(nulls) in one([ASK, calls("tide", json.dumps(nulls))])
    assert json.dumps(nulls) in one({"messages": json.dumps([ASK, calls("tide", nulls)])})
    tool = {"name": "tide", "parameters": {"required": ["port"]}}
    assert 'tide({"port": null, "at": {}})' in one([ASK, calls("tide", nulls)], tools=[tool])


def test_a_result_that_is_data_is_written_as_json_once():
    row = [ASK, calls("tide", ""), {"role": "tool", "content": {"high": True}}, says("b")]
    assert '«tide({})]»:[results:({"high": true})]' in one(row)
    assert '[tool:{"high": true}]' in one(row, LLAMA3)


@pytest.mark.parametrize(
    "answer",
    [
        [says("c", reasoning_content="b")],
        [says("c", thinking="b", reasoning="b")],
        [says("<think> b </think>c", reasoning_content="")],
        [says([{"type": "thinking", "thinking": "b", "text": ""}, *text("c")])],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]}, says("c")],
    ],
)
def test_every_form_of_reasoning_trains(answer):
    assert one([ASK, *answer], QWEN3) == "[user:a]:[assistant:«<think>b</think>c]»:"


@pytest.mark.parametrize(
    "row",
    [
        [
            *chat("a"),
            says("b", weight=0),
            *chat("c"),
            says("d", weight=1),
            ASK,
            says("e", weight=0),
        ],
        [ASK | {"weight": 0.0}, says("b", train=False, reasoning="unseen"), *chat("c", "d")],
        {"prompt": chat("a", "b", "c"), "completion": [says(text("d"))], "messages": None},
        {"prompt": np.array(chat("a", "b", "c")), "completion": "d", "label": True, "id": 7},
        {"prompt": chat("a", "b", "c"), "completion": [says(None, refusal="d")]},
    ],
)
def test_only_the_answers_that_the_row_names_train(row):
    expected = "[user:a]:[assistant:b]:[user:c]:[assistant:«d]»:"
    assert one(row) == one(row, last_turn_only=True) == expected


def test_a_greeting_of_no_weight_may_open_a_conversation():
    assert (
        one([says("hi", weight=0), *chat("a", "b")]) == "[assistant:hi]:[user:a]:[assistant:«b]»:"
    )


def test_two_strings_are_joined_without_the_template():
    for completion in (" blue", " blue<|im_end|>"):
        assert one({"prompt": "The sky is", "completion": completion}) == "The sky is« blue]»"


def test_every_form_of_a_system_message():
    system, expected = {"role": "system", "content": "S"}, "[system:S]:[user:a]:[assistant:«b]»:"
    assert one({"system": "S", "messages": chat("a", "b")}) == expected
    assert one({"system": "S", "messages": [system, *chat("a", "b")]}) == expected
    developer = [system | {"role": "developer"}, *chat("a", "b")]
    assert one(developer) == expected
    assert one(developer, "{# developer #}" + PLAIN).startswith("[developer:S]")


def test_a_template_that_reads_only_parts():
    template = TURNS.replace("BODY", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert one(chat(text("a", "b"), "c"), template) == "[user:ab]:[assistant:«c]»:"


def test_a_rows_options_are_its_own():
    columns = [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": np.False_},
        {"chat_template_kwargs": {"enable_thinking": None}},
    ]
    rows = [{"messages": chat("a", "b"), **each} for each in columns]
    quiet, musing = "<think></think>«b]»:", "«<think></think>b]»:"
    found = marked(rows, chat_template=QWEN3, enable_thinking=True)
    assert [each.partition("assistant:")[2] for each in found] == [quiet] * 3 + [musing]


ROW = {"messages": chat("a", "b")}
PAIR = {"prompt": [ASK], "completion": [says("b")]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([ASK, says("b", weight=0.5)], "Message 1, whose role is 'assistant', has weight=0.5"),
        ([ASK | {"weight": 1}, says("b")], "whose role is 'user', has weight=1"),
        ([ASK, says("b", weight=0)], "nothing to train on"),
        ([ASK, says("b", weight=1), {"type": "function_call", "weight": 0}], "one weight"),
        ([ASK | {"name": "Ann"}, says("b")], "leaves out the name of message 0"),
        ([ASK, says("b", thinking="c", reasoning="d")], "two different texts"),
        (chat([{"type": "image_url", "image_url": "x"}], "b"), "'image_url'.* is not text"),
        ([ASK, says("b", audio={"id": "x"})], "Message 1 has audio"),
        ([ASK, calls("tide", "{'port'")], "arguments in message 1 .* not JSON"),
        ([ASK, calls("tide", "[1]")], "Give a JSON object"),
        ([ASK, says("", tool_calls=[{"name": "tide", "args": PORT}])], "'arguments'"),
        ([ASK, says("", tool_calls=[{"type": "custom", "custom": {"name": "f"}}])], "'function'"),
        ([ASK, calls("tide", PORT) | {"content": "b"}], "leaves out the content of message 1"),
        (ROW | {"images": ["x.png"]}, "The row has images"),
        (ROW | {"weight": 2}, "The row's weight is 2"),
        (ROW | {"tools": "tide"}, "tools is 'tide', which is not JSON"),
        (ROW | {"chat_template_kwargs": {"persona": "x"}}, "leaves out the row's 'persona'"),
        (ROW | {"chat_template_kwargs": {"max_length": 4}}, "cannot set max_length"),
        (ROW | {"prompt": [ASK], "completion": "c"}, "messages are not its prompt"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}]}, "system differs"),
        (PAIR | {"label": False}, "unwanted"),
        ({"prompt": [ASK], "chosen": [says("b")], "rejected": [says("c")]}, "preference pair"),
        ({"prompt": "a", "completion": "b", "tools": [TOOL]}, "no template would read .'tools'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, message):
    with pytest.raises(ValueError, match=f"Conversation 1: .*{message}"):
        marked([PAIR, row], chat_template=LLAMA3)


def test_a_call_or_its_arguments_that_the_template_skips_are_refused():
    answer = says("", tool_calls=calls("tide", PORT)["tool_calls"] * 2)
    with pytest.raises(ValueError, match="leaves out the tool_calls of message 1"):
        one([ASK, answer], QWEN2.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    with pytest.raises(ValueError, match="leaves out the arguments"):
        one([ASK, answer], QWEN2.replace("c.function.arguments | tojson", "''"))
