"""One turn of the assistant as text: the prompt that generation is given, and what follows it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxshard.data.chats.marks import TAG, Marks
from jaxshard.data.chats.rows import Message, function_of
from jaxshard.data.chats.template import PROBE, Template


class Turn(NamedTuple):
    prompt: str
    answer: str  # through the end token
    after: str  # what the template puts after that


def last_turn(template: Template, messages: Sequence[Message], first_new: int) -> Turn:
    """The last message's turn. Checks that its text shows the messages from `first_new` on."""
    if len(messages) == 1:
        raise ValueError(
            "Message 0 is the assistant's, so it has no prompt. Put a system or a user message "
            "before it, give it a weight of 0, or leave it out."
        )
    prompt, written = _prompt_and_answer(template, messages)
    _check_messages_shown(template, messages, first_new)
    if first_new == 0:
        _check_options_shown(template, messages, prompt)
    length = _length_through_end_token(template, messages[-1], written)
    return Turn(prompt, written[:length], written[length:])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of what both begin with."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _prompt_and_answer(template: Template, messages: Sequence[Message]) -> tuple[str, str]:
    prompt, text = template.render(messages[:-1], prompt=True), template.render(messages)
    if messages[-1].fields["content"].strip() not in text[len(prompt) :]:
        text = _with_whole_content(template, messages, text)
    if text.startswith(prompt):
        return prompt, text[len(prompt) :]
    if messages[0].fields["role"] == "system" and text == template.try_render(messages[1:]):
        # Mistral's templates write the system message only while no answer follows.
        bare = template.try_render(messages[1:-1], prompt=True)
        ending = bare[shared_length(prompt, bare) :]
        if ending and prompt.endswith(ending) and text.startswith(bare):
            return prompt, text[len(bare) :]
    start = max(shared_length(prompt, text) - 20, 0)
    raise ValueError(
        f"The chat template prompts for message {messages[-1].number} with "
        f"{prompt[start:][:80]!r}, but writes it as {text[start:][:80]!r}, so the model would not "
        "learn what it is asked for. Begin the content as the prompt does, or pass options that "
        "suit the messages, such as enable_thinking=, or another chat_template=."
    )


def _with_whole_content(template: Template, messages: Sequence[Message], text: str) -> str:
    """Puts back the reasoning that a template such as DeepSeek-R1's cuts from every answer."""
    *context, answer = messages
    frame = template.try_render([*context, answer.with_fields(content=PROBE)])
    before, found, after = frame.rpartition(PROBE)
    if not (found and text.startswith(before) and text.endswith(after)):
        return text
    content, kept = answer.fields["content"], text[len(before) : len(text) - len(after)].strip()
    cut = content.rstrip().removesuffix(kept)
    # A template that has written one of these tags itself leaves no place for the reasoning.
    has_place = not before.rstrip().endswith(tuple(TAG.findall(cut)))
    return before + content + after if cut + kept == content.rstrip() and has_place else text


def _length_through_end_token(template: Template, message: Message, written: str) -> int:
    end = template.end_token
    if end and written.count(end) > message.fields["content"].count(end):
        return written.rindex(end) + len(end)
    # A call of a tool may have an end token of its own.
    length = len(written.rstrip())
    ends = [match.end() for match in template.special_tokens.finditer(written)]
    if "tool_calls" in message.fields and length in ends:
        return length
    raise ValueError(
        f"The chat template ends message {message.number} with {written[-40:]!r}, without "
        f"{repr(end) if end else 'an end token'}, so the model would not learn to stop. Name the "
        "text that ends a turn as end_token=, or add one to the template."
    )


def _check_messages_shown(template: Template, messages: Sequence[Message], first: int) -> None:
    marks = Marks()
    marked = [*messages[:first], *(marks.put_in(m, m is messages[-1]) for m in messages[first:])]
    text = template.try_render(marked)
    if not (text and marks.missing_from(text)):  # a template that fails on a mark has read it
        return
    with contextlib.suppress(ValueError):
        text = "".join(_prompt_and_answer(template, marked))
    if missing := marks.missing_from(text):
        field, message = missing[0]
        cure = "Write it in a form that the template knows"
        if field in ("reasoning", "name"):
            cure = "Write it into the content as the model should see it, remove it"
        raise ValueError(
            f"The chat template leaves out the {field} of message {message.number}, whose role is "
            f"{message.fields['role']!r}, in whole or in part. {cure}, or pass another "
            "chat_template=."
        )


def _check_options_shown(template: Template, messages: Sequence[Message], prompt: str) -> None:
    for option in ("tools", "documents"):
        if not (entries := template.options.get(option)):
            continue
        tools = [e for e in entries if isinstance(e, Mapping)] if option == "tools" else []
        unnamed = any(function_of(tool).get("name", "") not in prompt for tool in tools)
        if unnamed or prompt == template.try_render(messages[:-1], True, **{option: None}):
            raise ValueError(
                f"The chat template leaves out {option}. Describe them in a system message, or "
                "pass another chat_template=."
            )
