"""Reading a data set's row, in any of the forms that chats are stored in, into one form."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Json = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TOOL_ROLES = ("tool", "ipython")
_WEIGHT_FIELDS = ("weight", "train", "loss")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_OPTION_COLUMNS = ("documents", "enable_thinking", "reasoning_effort")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_FORM = (
    "Give a list of conversations, each a list of {'role': ..., 'content': ...} messages, or a row "
    "with 'messages' or with 'prompt' and 'completion'."
)


class Message(NamedTuple):
    number: int  # its place in the row, for errors
    fields: Json  # for the template; `content` is a string, unless it is a tool's data
    trains: bool

    def with_fields(self, **changed: Any) -> "Message":
        return self._replace(fields=self.fields | changed)


class Chat(NamedTuple):
    messages: list[Message]
    options: Json  # the row's own arguments for the template


class PlainText(NamedTuple):
    """A prompt and a completion that are strings, which TRL joins without a template."""

    prompt: str
    completion: str


class _FromText(dict):
    """An object that was stored as JSON text, whose nulls are meant and not a table's filling."""


def read_row(row: object, shared_tools: Iterable[object] = ()) -> Chat | PlainText:
    """What a row says. Raises a ValueError if some of that cannot be honoured."""
    columns = _present(row) if isinstance(row, Mapping) else {"messages": row}
    _refuse_media(columns, "The row")
    if columns.get("weight", 1) != 1:
        raise ValueError(
            f"The row's weight is {columns['weight']!r:.80}, but all documents train alike. Leave "
            "out or repeat rows, and remove the column."
        )
    if "completion" in columns and columns.get("label") in (False,):  # TRL's unpaired preferences
        raise ValueError(
            "The row's label marks its completion as unwanted. Leave the row out, or remove the "
            "column if your loss reads it."
        )
    options = _options(columns)
    prompt, completion = columns.get("prompt"), columns.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str) and "messages" not in columns:
        if unused := [*options, *["system"] * bool(columns.get("system"))]:
            raise ValueError(
                f"The prompt and the completion are strings, so no template would read {unused}. "
                "Give each as a list of messages."
            )
        return PlainText(prompt, completion)
    items, first_trained = _items(columns)
    tools = options.get("tools", shared_tools)
    messages = list(_messages(items, first_trained, tools))
    if system := columns.get("system"):
        opening = _message(0, {"role": "system", "content": system}, False, tools)
        if not messages or messages[0].fields["role"] != "system":
            messages.insert(0, opening)
        elif messages[0].fields["content"] != opening.fields["content"]:
            raise ValueError("The row's system differs from its system message. Keep one of them.")
    return Chat(messages, options)


def read_tools(tools: object) -> list[Any]:
    """Tools as a list, from JSON text or from objects. Python functions are kept."""
    listed = [_parsed(tool, "A tool") for tool in _listed(_parsed(tools, "tools"))]
    for number, tool in enumerate(listed):
        if not (isinstance(tool, Mapping) or callable(tool)):
            raise ValueError(f"Tool {number} is {tool!r:.80}. Give its JSON schema.")
        if isinstance(tool, Mapping) and tool.get("type") == "function" and "name" in tool:
            listed[number] = nested(tool)  # from OpenAI's Responses API
    return listed


def nested(entry: Mapping[str, Any]) -> Json:
    """A tool or a call in the form that most templates read: `{"type": ..., "function": ...}`."""
    if "function" in entry or "name" not in entry:
        return dict(entry)
    outer = {key: value for key, value in entry.items() if key in ("id", "type")}
    inner = {key: value for key, value in entry.items() if key not in outer}
    return {"type": "function", **outer, "function": inner}


def function_of(entry: Mapping[str, Any]) -> Json:
    """The part of a tool or a call that has its name, whether it is nested or not."""
    return entry.get("function", entry)


def with_function(call: Json, **changed: Any) -> Json:
    """The call with another name or other arguments."""
    return call | ({"function": call["function"] | changed} if "function" in call else changed)


def _options(columns: Json) -> Json:
    options = _without_nulls(columns.get("chat_template_kwargs") or {})
    options = _parsed(options, "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise ValueError(f"chat_template_kwargs is {options!r:.80}. Give a mapping.")
    options = {n: _without_nulls(columns[n]) for n in _OPTION_COLUMNS if n in columns} | options
    tools = read_tools(options.pop("tools", None))
    tools += read_tools(_without_nulls(columns.get("tools")))
    tools += map(nested, read_tools(_without_nulls(columns.get("functions"))))
    return options | ({"tools": tools} if tools else {})


def _items(columns: Json) -> tuple[list[Any], int]:
    """The row's messages as they are stored, and the number of the first that may train."""
    whole = columns.get("messages")
    if isinstance(whole, str) and whole.lstrip().startswith("["):
        whole = _parsed(whole, "messages")
    if "completion" in columns:
        prompt, completion = (
            [{"role": role, "content": part}] if isinstance(part, str) else _listed(part)
            for role, part in [
                ("user", columns.get("prompt")),
                ("assistant", columns["completion"]),
            ]
        )
        if whole is not None and _without_nulls(whole) != _without_nulls(prompt + completion):
            raise ValueError(
                "The row's messages are not its prompt and its completion. Remove the columns that "
                "should not train."
            )
        return prompt + completion, len(prompt)
    if whole is None and "chosen" in columns:
        raise ValueError(
            "The row is a preference pair. Give a row for each side, with its 'prompt' and with "
            "'chosen' or 'rejected' as the 'completion'."
        )
    if isinstance(whole, str | Mapping) or not isinstance(whole, Iterable):
        found = columns if whole is None else whole
        raise ValueError(f"{found!r:.80} is not a list of messages. {_FORM}")
    return list(whole), 0


def _messages(items: list[object], first_trained: int, tools: Iterable[Any]) -> Iterator[Message]:
    """The items as messages. OpenAI's Responses API stores a turn as several items."""
    turn: Json = {}  # the assistant's message that such items join
    start = 0
    for number, item in enumerate(items):
        fields = _present(item.model_dump() if hasattr(item, "model_dump") else item)
        kind = None if "role" in fields else fields.get("type")
        joins = kind == "function_call" or (
            fields.get("role") == "assistant" and turn.keys() == {"role", "reasoning"}
        )
        if turn and (not joins or number == first_trained):
            yield _message(start, turn, start >= first_trained, tools)
            turn = {}
        start = start if turn else number
        if kind == "reasoning":
            parts = _listed(fields.get("content")) or _listed(fields.get("summary"))
            turn = {"role": "assistant", "reasoning": "".join(_texts(number, parts))}
        elif kind == "function_call":
            call = {"id": fields.get("call_id")} | {k: fields.get(k) for k in ("name", "arguments")}
            calls = [*_calls_in(number, turn.get("tool_calls")), nested(call)]
            weights = {name: fields[name] for name in _WEIGHT_FIELDS if name in fields}
            turn = weights | turn | {"role": "assistant", "tool_calls": calls}
            if not weights.items() <= turn.items():
                raise ValueError(
                    f"Messages {start} to {number} are one turn. Give them one weight."
                )
        elif kind == "function_call_output":
            result = {"tool_call_id": fields.get("call_id"), "content": fields.get("output")}
            yield _message(number, {"role": "tool", **_present(result)}, False, tools)
        elif fields.get("role") == "assistant":
            turn |= fields
        elif isinstance(fields.get("role"), str):
            yield _message(number, fields, False, tools)
        else:
            raise ValueError(f"Message {number} is {item!r:.80}, which has no role. {_FORM}")
    if turn:
        yield _message(start, turn, start >= first_trained, tools)


def _message(number: int, stored: Json, may_train: bool, tools: Iterable[Any]) -> Message:
    _refuse_media(stored, f"Message {number}")
    fields = dict(stored, role="tool" if stored["role"] == "function" else stored["role"])
    calls = _calls_in(number, fields.pop("tool_calls", None))
    calls += map(nested, _calls_in(number, fields.pop("function_call", None)))
    if calls:
        fields["tool_calls"] = [_call(number, call, tools) for call in calls]
    content, refusal = fields.get("content"), fields.pop("refusal", "")
    thoughts = [fields.pop(name) for name in REASONING_FIELDS if name in fields]
    if content is None and not (calls or refusal):
        raise ValueError(f"The content of message {number} is None. Give a string.")
    if fields["role"] in TOOL_ROLES and not _is_text(content):
        fields["content"] = _without_nulls(content)
    else:
        text, thought = _texts(number, content)
        fields["content"] = text + _texts(number, refusal)[0]
        thoughts.append(thought)
    thoughts = ["".join(_texts(number, each)) for each in thoughts]
    if len(distinct := {each for each in thoughts if each.strip()}) > 1:
        raise ValueError(f"Message {number} has two different texts as its reasoning. Keep one.")
    if distinct:  # templates differ in the name that they read
        fields |= dict.fromkeys(REASONING_FIELDS, distinct.pop())
    return Message(number, fields, _has_weight(number, fields) and may_train)


def _has_weight(number: int, fields: Json) -> bool:
    weights = {name: fields[name] for name in _WEIGHT_FIELDS if name in fields}
    for name, weight in weights.items():
        if weight not in ((0, 1) if fields["role"] == "assistant" else (0,)):
            raise ValueError(
                f"Message {number}, whose role is {fields['role']!r}, has {name}={weight!r:.80}. "
                "Only the assistant's messages train, and all alike: give 1 for those that should, "
                "and 0 for the others."
            )
    return all(weights.values())


def _texts(number: int, content: object) -> tuple[str, str]:
    """The text and the reasoning of content that is a string or a list of parts."""
    text: list[str] = []
    reasoning: list[str] = []
    for part in _listed(content):
        fields = {"text": part} if isinstance(part, str) else _present(part)
        kind = fields.get("type", "text")
        value = fields.get(kind, fields.get("text", fields.get("content")))
        if kind in _REASONING_PARTS and value is not None:
            reasoning += _texts(number, value)
        elif kind in _TEXT_PARTS and isinstance(value, str):
            text.append(value)
        else:
            raise ValueError(
                f"The content of message {number} holds {part!r:.80}, which is not text. Give a "
                "string, or parts such as {'type': 'text', 'text': ...}; calls go in tool_calls."
            )
    return "".join(text), "".join(reasoning)


def _is_text(result: object) -> bool:
    """Whether a tool's result is a string or content in parts, and not data."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image")
    parts = [] if isinstance(result, Mapping) else _listed(result)
    in_parts = bool(parts) and all(_present(part).get("type") in kinds for part in parts)
    return isinstance(result, str) or in_parts


def _calls_in(number: int, value: object) -> list[Json]:
    name = f"A tool call of message {number}"
    calls = [_parsed(call, name) for call in _listed(_parsed(value, name))]
    if strays := [call for call in calls if not isinstance(call, Mapping)]:
        raise ValueError(f"{name} is {strays[0]!r:.80}. Give its 'name' and its 'arguments'.")
    return [_present(call) for call in calls if any(map(_without_nulls, call.values()))]


def _call(number: int, stored: Json, tools: Iterable[Any]) -> Json:
    call, function = _without_nulls(stored), _present(function_of(stored))
    name = function.get("name")
    if not isinstance(name, str) or function.keys() & {"args", "input", "parameters"}:
        raise ValueError(
            f"A tool call of message {number} is {call!r:.80}. Give it as "
            "{'type': 'function', 'function': {'name': ..., 'arguments': ...}}."
        )
    given = function.get("arguments", {})
    if isinstance(given, Mapping) and not isinstance(given, _FromText):
        # A table gives each call the arguments of all the others, as nulls.
        required = _required_arguments(name, tools)
        kept = [key for key, value in given.items() if not _is_null(value) or key in required]
        arguments = {key: _without_nulls(given[key]) for key in kept}
    else:
        arguments = _parsed(given, f"The text of the arguments in message {number}")
    if not isinstance(arguments, dict | None):
        raise ValueError(
            f"The arguments in message {number} are {arguments!r:.80}. Give a JSON object."
        )
    call = with_function(call, arguments=arguments or {})
    return {"type": "function"} | call if "function" in call else call


def _required_arguments(name: str, tools: Iterable[Any]) -> list[str]:
    for function in (function_of(tool) for tool in tools if isinstance(tool, Mapping)):
        if function.get("name") == name:
            return _listed(_present(function.get("parameters")).get("required"))
    return []


def _refuse_media(fields: Json, owner: str) -> None:
    if media := [name for name in _MEDIA_FIELDS if _listed(fields.get(name))]:
        raise ValueError(
            f"{owner} has {media[0]}, and tokenize_chats reads only text. Use the model's "
            "processor, or remove the field."
        )


def _parsed(value: object, name: str) -> Any:
    """The value, or what it encodes if it is JSON text. Empty text encodes nothing."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, object_hook=_FromText) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is {value!r:.80}, which is not JSON ({error}).") from None


def _listed(value: object) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    return [] if value is None else [value]


def _is_null(value: object) -> bool:
    """Arrow fills a missing field with None, and pandas with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _present(value: object) -> Json:
    """A mapping's fields that are not null. Anything else has none."""
    return {k: v for k, v in value.items() if not _is_null(v)} if isinstance(value, Mapping) else {}


def _without_nulls(value: object) -> Any:
    """The value in Python's own types, without the null fields that a table may have added."""
    if isinstance(value, _FromText):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in _present(value).items()}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
