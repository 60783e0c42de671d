"""Joining a conversation's turns into as few texts as hold each turn after its own prompt.

Rendering the whole conversation for every turn takes quadratic time. So a long document grows by
stretches that double it. Each turn of a stretch is rendered after an excerpt of what came before,
and the stretch is kept only if the whole conversation up to its end gives the very same text.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxshard.data.chats.rows import Message
from jaxshard.data.chats.template import Template
from jaxshard.data.chats.turns import Turn, last_turn

_FEWEST_TURNS_FOR_EXCERPTS = 4  # before that, an excerpt saves nothing


@dataclasses.dataclass
class Document:
    text: str
    answers: list[tuple[int, int]]  # the start and the stop of each stretch of text that trains


def documents(
    template: Template, messages: Sequence[Message], trained: Sequence[int]
) -> Iterator[Document]:
    """The documents in which the messages at the places `trained` train, each once."""

    def whole(index: int) -> Turn:
        first_new = trained[index - 1] + 1 if index else 0
        return last_turn(template, messages[: trained[index] + 1], first_new)

    turn, done, excerpts_hold = whole(0), 1, True
    answers = [_span(turn)]
    while done < len(trained):
        text, added = turn.prompt + turn.answer, []
        if excerpts_hold and len(answers) >= _FEWEST_TURNS_FOR_EXCERPTS:
            places = trained[done - 1 : done + len(answers)]
            added = list(_from_excerpts(template, messages, places, turn.answer))
        following = whole(done + max(len(added) - 1, 0))
        if added:
            expected = text + "".join(each.prompt + each.answer for each in added[:-1])
            if following[:2] != (expected + added[-1].prompt, added[-1].answer):
                excerpts_hold = False
                continue
            for each in added[:-1]:
                answers.append(_span(each, offset=answers[-1][1]))
                done += 1
        elif not following.prompt.startswith(text):  # the template has rewritten an earlier turn
            yield Document("".join(turn), answers)
            answers = []
        turn, done = following, done + 1
        answers.append(_span(turn))
    yield Document("".join(turn), answers)


def _from_excerpts(
    template: Template, messages: Sequence[Message], places: Sequence[int], answer: str
) -> Iterator[Turn]:
    """The turns at `places[1:]`, each with only the text since the turn before as its prompt.

    `answer` is that at `places[0]`. An excerpt is the conversation's opening and the messages from
    the turn before on. This stops at a turn whose excerpt fails, or rewrites the turn before.
    """
    roles = [message.fields["role"] for message in messages[: places[0] + 1]]
    question = roles.index("user") if "user" in roles else 0
    opening = messages[: roles.index("assistant", question)]
    start = template.try_render(opening, prompt=True)
    for previous, place in itertools.pairwise(places):
        excerpt = [*opening, *messages[previous : place + 1]]
        try:
            turn = last_turn(template, excerpt, len(opening) + 1)
        except ValueError:  # the whole conversation decides whether that is an error
            return
        if not turn.prompt.startswith(start + answer):
            return
        yield turn._replace(prompt=turn.prompt[len(start) + len(answer) :])
        answer = turn.answer


def _span(turn: Turn, offset: int = 0) -> tuple[int, int]:
    start = offset + len(turn.prompt)
    return start, start + len(turn.answer)
