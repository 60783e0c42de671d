"""Long conversations: each turn trains after its true prompt, with work linear in the turns."""

import itertools

import numpy as np
import pytest

import jaxshard as js
from tests.support.chats import LLAMA3, MISTRAL, PLAIN, QWEN2, QWEN3, TURNS, calls, chat, says, smol

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
# What these write for a turn depends on messages far from it.
NUMBERED = TURNS.replace("BODY", "{{ loop.index }}. {{ m.content }}")
LATE_HEADER = "{{ 'A long talk.' if messages | length > 12 }}" + PLAIN
RECENT = TURNS.replace(
    "BODY", "{{ m.content if loop.revindex + add_generation_prompt < 12 else m.content[-1:] }}"
)
EVERY_THIRD = "{{ 'Be brief.' if (messages | length + 1) // 2 % 3 == 0 }}" + PLAIN


def talk(turns):
    return chat(*(f"text {number}" for number in range(2 * turns)))


def errand(steps, question="go", **fields):
    """One question, and a chain of calls that answers it."""
    result = {"role": "tool", "content": "high"}
    chain = [[calls("tide", {"day": day}, **fields), result, result] for day in range(steps - 1)]
    return [*chat(question), *itertools.chain(*chain), says("done", **fields)]


def turn_by_turn(messages, **options):
    """The definition: the text of each document and of its answers, from whole renderings."""
    documents, so_far = [], None
    for end, message in enumerate(messages, start=1):
        if message["role"] == "assistant" and message.get("weight", 1):
            shown = [each | {"content": each["content"] or ""} for each in messages[:end]]
            prompt, text = (
                smol().apply_chat_template(
                    part, tokenize=False, add_generation_prompt=ask, **options
                )
                for part, ask in [(shown[:-1], True), (shown, False)]
            )
            assert text.startswith(prompt)
            earlier = documents.pop()[1] if so_far and prompt.startswith(so_far) else ""
            so_far = text.rstrip()
            documents.append((text, earlier + so_far[len(prompt) :]))
    return documents


MIXED = [*talk(7), *errand(9, "one"), *talk(2), *errand(6, "two")]
SOME_WEIGHTLESS = [m | {"weight": 0} if n % 3 == 0 else m for n, m in enumerate(talk(20))]
MUSING = [*errand(11, reasoning_content="hm"), *talk(2), *errand(7, reasoning_content="so")]
CASES = {
    "qwen2": (QWEN2, MIXED, 1),
    "llama3": (LLAMA3, MIXED, 1),
    "mistral": (MISTRAL, MIXED, 11),
    "qwen3": (QWEN3, MUSING, 4),
    "qwen3 without reasoning": (QWEN3, talk(6), 6),
    "weights": (QWEN2, SOME_WEIGHTLESS, 1),
    "numbered": (NUMBERED, talk(12), 1),
    "late header": (LATE_HEADER, talk(12), 2),
    "recent": (RECENT, talk(12), 8),
    "every third": (EVERY_THIRD, talk(12), 8),
}


@pytest.mark.parametrize(("template", "messages", "count"), CASES.values(), ids=CASES)
def test_documents_are_those_of_rendering_every_turn_whole(template, messages, count):
    options = {"chat_template": template, "tools": TOOLS if "tools" in template else None}
    chats = js.tokenize_chats([messages], smol(), **options)
    found = [
        (smol().decode(ids), smol().decode(labels[labels != -100]))
        for ids, labels in zip(chats["input_ids"], map(np.array, chats["labels"]), strict=True)
    ]
    assert found == turn_by_turn(messages, **options) and len(found) == count


def test_a_fault_deep_in_a_conversation_is_found():
    messages = talk(20)
    messages[21] |= {"reasoning_content": "lost"}
    with pytest.raises(ValueError, match="leaves out the reasoning of message 21"):
        js.tokenize_chats([messages], smol())


@pytest.mark.parametrize(
    ("template", "conversation"),
    [(None, talk), (LLAMA3, errand), (QWEN3, lambda steps: errand(steps, reasoning_content="hm"))],
    ids=["smol", "llama3", "qwen3"],
)
def test_the_work_is_linear_in_the_turns(template, conversation, monkeypatch):
    lengths = []

    def count(method):
        original = getattr(smol(), method)

        def counted(*arguments, **options):
            lengths.append(len(str(arguments or options["text"])))
            return original(*arguments, **options)

        monkeypatch.setattr(smol(), method, counted)

    def characters_read(turns):
        lengths.clear()
        js.tokenize_chats([conversation(turns)], smol(), chat_template=template)
        return sum(lengths)

    count("apply_chat_template")
    count("_encode_plus")
    assert characters_read(128) < 4.5 * characters_read(32)
