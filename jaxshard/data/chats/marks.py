"""Finding out which fields of a message a chat template writes.

Templates pass over the roles and fields that they do not know, in silence. So messages are also
rendered with a mark in every field, and a mark that is missing from the text names what was lost.
"""

import re

from jaxshard.data.chats.rows import (
    REASONING_FIELDS,
    TOOL_ROLES,
    Json,
    Message,
    function_of,
    with_function,
)
from jaxshard.data.chats.template import PROBE

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # such as </think>, at which a template may cut
_MARK = re.compile(rf"{PROBE}\d{{6}}")


class Marks:
    """Puts a mark of its own into each field of messages, and remembers which is where."""

    def __init__(self) -> None:
        self._fields: dict[str, tuple[str, Message]] = {}

    def put_in(self, message: Message, is_answer: bool) -> Message:
        """The message with marks. `is_answer` says that it is the turn that trains."""
        fields = message.fields
        # Generation, too, may see an earlier answer without its reasoning.
        whole = is_answer or fields["role"] != "assistant"
        changed: Json = {"content": self._content(message, whole)}
        if whole and REASONING_FIELDS[0] in fields:
            changed |= dict.fromkeys(REASONING_FIELDS, self._new("reasoning", message))
        if fields.get("name") and fields["role"] not in TOOL_ROLES:
            changed["name"] = self._new("name", message)
        if "tool_calls" in fields:
            changed["tool_calls"] = [self._call(call, message) for call in fields["tool_calls"]]
        return message.with_fields(**changed)

    def missing_from(self, text: str) -> list[tuple[str, Message]]:
        """The name and the message of each field that has a mark which the text lacks."""
        found = set(_MARK.findall(text))
        return [field for mark, field in self._fields.items() if mark not in found]

    def _new(self, field: str, message: Message) -> str:
        mark = f"{PROBE}{len(self._fields):06}"
        self._fields[mark] = field, message
        return mark

    def _content(self, message: Message, whole: bool) -> str | Json:
        """Marks both ends of each text between tags, or only the end of the last."""
        content = message.fields["content"]
        if not isinstance(content, str):
            return {"key": self._new("content", message)}
        pieces = TAG.split(content)
        if not whole:
            return content + (self._new("content", message) if pieces[-1].strip() else "")
        for place in range(0, len(pieces), 2):
            if text := pieces[place].strip():
                start, end = self._new("content", message), self._new("content", message)
                pieces[place] = pieces[place].replace(text, start + text + end)
        marked = "".join(pieces)
        only_tags = marked == content and content.strip()
        return content + self._new("content", message) if only_tags else marked

    def _call(self, call: Json, message: Message) -> Json:
        call = with_function(call, name=self._new("tool_calls", message))
        arguments = function_of(call)["arguments"]
        if arguments in ({}, "{}"):
            return call
        mark = self._new("arguments of the tool_calls", message)
        marked = mark if isinstance(arguments, str) else dict.fromkeys(arguments, mark)
        return with_function(call, arguments=marked)
