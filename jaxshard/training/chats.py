"""Conversations as token ids, with labels on the assistant's turns alone.

A turn is what the template adds to the prompt that generation would be given. So a template needs
no `{% generation %}` markers, and a turn trains in the context in which it would be generated.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from jaxshard.layers.embedding import IGNORED

Message = Mapping[str, Any]
_PROBE = "a text that no template holds"
_FORM = "Give a list of conversations, each a list of {'role': ..., 'content': ...} messages."
# Arguments of `apply_chat_template` that would change what a turn is, or what comes back.
_NOT_OPTIONS = frozenset(
    """add_generation_prompt continue_final_message tokenize padding truncation max_length
    return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs""".split()  # noqa: SIM905
)


def tokenize_chats(
    conversations: Iterable[Sequence[Message] | Mapping[str, Any]],
    tokenizer: Any,
    *,
    last_turn_only: bool = False,
    end_token: str | None = None,
    **template_options: Any,
) -> dict[str, list[Any]]:
    """Conversations as documents for `pack`, which train on the assistant's turns alone.

    Returns the lists `input_ids`, `labels` and `conversation`, with an entry for each document. A
    turn's labels run from the end of the generation prompt through the end token, and the others
    are -100. A conversation, up to the assistant's last turn, is one document, unless the template
    rewrites a turn once another follows. Then a new document begins, and `conversation` has the
    number of the one that each came from.

    Args:
        conversations: Each a list of messages, or a mapping with `messages` and its own `tools`.
        last_turn_only: Labels only the assistant's last turn, so each conversation is one document.
        end_token: The text that ends a turn; by default it is read from the template.
        **template_options: For `apply_chat_template`, such as `tools`, `chat_template` or
            `enable_thinking`.
    """
    if refused := sorted(_NOT_OPTIONS & template_options.keys()):
        raise ValueError(
            f"tokenize_chats does not take {', '.join(refused)}. It returns whole conversations as "
            "lists; js.pack pads them, and its too_long= shortens them."
        )
    if not hasattr(tokenizer, "apply_chat_template"):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}. Pass the conversations, and then a "
            "tokenizer of transformers."
        )
    if not (tokenizer.chat_template or template_options.get("chat_template")):
        raise ValueError(
            "The tokenizer has no chat template. Use an instruction-tuned model's, or set "
            "tokenizer.chat_template."
        )
    if end_token is not None and not (isinstance(end_token, str) and end_token):
        raise ValueError(f"end_token={end_token!r} must be a token's text, such as '<|im_end|>'.")
    shared = _Template(tokenizer, template_options, _special_tokens(tokenizer), end_token)
    if end_token is None:
        shared = shared._replace(end_token=shared.usual_end())
    result: dict[str, list[Any]] = {"input_ids": [], "labels": [], "conversation": []}
    for number, conversation in enumerate(conversations):
        template = shared
        if isinstance(conversation, Mapping) and conversation.get("tools"):
            template = shared._replace(options=template_options | {"tools": conversation["tools"]})
        try:
            documents = _documents(template, _checked_messages(conversation), last_turn_only)
        except ValueError as error:
            raise ValueError(f"Conversation {number}: {error}") from error.__cause__
        for ids, labels in documents:
            result["input_ids"].append(ids)
            result["labels"].append(labels)
            result["conversation"].append(number)
    return result


class _Turn(NamedTuple):
    """Three texts from the conversation's start, each of which begins with the one before."""

    prompt: str
    answered: str  # through the end token
    rendered: str  # with what the template puts after that


class _Template(NamedTuple):
    tokenizer: Any
    options: dict[str, Any]
    special: re.Pattern[str]
    end_token: str | None

    def render(self, messages: Sequence[Message], prompt: bool = False, **changed: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **self.options | changed
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(
                f"The chat template fails on the messages up to {len(messages) - 1}: {error}"
            ) from error

    def encode(self, text: str) -> list[int]:
        # The template writes any start token itself, and `pack` sees to the length.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def usual_end(self) -> str | None:
        """The token that follows a plain answer."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        try:
            after = self.special.findall(self.render(chat).partition(_PROBE)[2])
        except ValueError as error:
            raise ValueError(
                "The chat template fails on a plain question and its answer, so its end token is "
                f"not known: {error.__cause__}. Mend the template, or pass end_token=."
            ) from error.__cause__
        end = self.tokenizer.eos_token
        return end if end in after else next(iter(after), None)

    def turn(self, messages: Sequence[Message]) -> _Turn:
        """The last of the messages, which is the assistant's."""
        number = len(messages) - 1
        if number == 0:
            raise ValueError(
                "Message 0 is the assistant's, so it has no prompt. Put a system or a user message "
                "before it, or leave it out."
            )
        prompt, rendered = self.render(messages[:-1], prompt=True), self.render(messages)
        if not rendered.startswith(prompt):
            start = max(_shared(prompt, rendered) - 20, 0)
            raise ValueError(
                f"The chat template prompts for message {number} with {prompt[start:][:80]!r}, but "
                f"writes it as {rendered[start:][:80]!r}, so the model would not learn what it is "
                "asked for. Pass options that suit the messages, such as enable_thinking=, or "
                "another chat_template=."
            )
        answer = rendered[len(prompt) :]
        if self.end_token and answer.count(self.end_token) > (
            (messages[-1].get("content") or "").count(self.end_token)
        ):
            length = answer.rindex(self.end_token) + len(self.end_token)
        else:  # a call of a tool may have an end token of its own
            ends = [match.end() for match in self.special.finditer(answer)]
            length = len(answer.rstrip())
            if not (messages[-1].get("tool_calls") and length in ends):
                raise ValueError(
                    f"The chat template ends message {number} with {answer[-40:]!r}, without "
                    f"{repr(self.end_token) if self.end_token else 'an end token'}, so the model "
                    "would not learn to stop. Name the text that ends a turn as end_token=, or add "
                    "one to the template."
                )
        return _Turn(prompt, prompt + answer[:length], rendered)

    def check_shown(self, messages: Sequence[Message], first: int, text: str) -> None:
        """Templates pass over the roles and fields that they do not know, in silence."""
        for number, message in enumerate(messages[first:], first):
            others = {"tool_calls": {k: v for k, v in message.items() if k != "tool_calls"}}
            if (message.get("content") or "").strip() not in text:  # it may only be escaped
                others["content"] = {**message, "content": _PROBE}
            for field, other in others.items():
                changed = [*messages[:number], other, *messages[number + 1 :]]
                if message.get(field) and self._gives(text, changed):
                    raise ValueError(
                        f"The chat template leaves out the {field} of message {number}, whose role "
                        f"is {message['role']!r}. Write it in a form that the template knows, or "
                        "pass another chat_template=."
                    )
        if first == 0 and self.options.get("tools") and self._gives(text, messages, tools=None):
            raise ValueError(
                "The chat template leaves out tools. Describe them in a system message, or pass "
                "another chat_template=."
            )

    def _gives(self, text: str, messages: Sequence[Message], **changed: Any) -> bool:
        try:
            return self.render(messages, **changed) == text
        except ValueError:  # then the template does read what was changed
            return False


def _special_tokens(tokenizer: Any) -> re.Pattern[str]:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    texts = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _checked_messages(conversation: Any) -> list[Message]:
    messages = conversation.get("messages") if isinstance(conversation, Mapping) else conversation
    if isinstance(messages, str) or not isinstance(messages, Iterable):
        raise ValueError(f"{conversation!r:.80} is not a list of messages. {_FORM}")
    checked: list[Message] = []
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"Message {number} is {message!r:.80}, which has no role. {_FORM}")
        content = message.get("content")
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise ValueError(f"The content of message {number} is {content!r:.80}. Give a string.")
        # A table of messages fills the fields that one lacks with None.
        checked.append({k: v for k, v in message.items() if v is not None or k == "content"})
    return checked


def _documents(
    template: _Template, messages: list[Message], last_turn_only: bool
) -> list[tuple[list[int], list[int]]]:
    ends = [n + 1 for n, message in enumerate(messages) if message["role"] == "assistant"]
    if not ends:
        raise ValueError(
            "No message has the role 'assistant', so there is nothing to train on. The roles are "
            f"{sorted({message['role'] for message in messages})}."
        )
    ends = ends[-1:] if last_turn_only else ends
    groups: list[list[_Turn]] = []  # of turns that one text holds as they were written
    for first, end in zip([0, *ends], ends, strict=False):
        turn = template.turn(messages[:end])
        template.check_shown(messages[:end], first, turn.rendered)
        if groups and turn.prompt.startswith(groups[-1][-1].answered):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [_labelled(template, turns) for turns in groups]


def _labelled(template: _Template, turns: list[_Turn]) -> tuple[list[int], list[int]]:
    ids = template.encode(turns[-1].rendered)
    labels = [IGNORED] * len(ids)
    for turn in turns:
        # A token that lies across either edge of a turn holds some of the answer, and so trains.
        start, answered = _shared(template.encode(turn.prompt), ids), template.encode(turn.answered)
        stop = min(len(answered), _shared(answered, ids) + 1)
        labels[start:stop] = ids[start:stop]
    return ids, labels


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of what both begin with."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
