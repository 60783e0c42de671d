"""Chat templates in the manner of published ones, and a way to read what trains in a chat."""

import functools
import itertools

import transformers

import jaxshard as js

TURNS = """{% for m in messages %}<|im_start|>{{ m.role + '\n' }}BODY<|im_end|>{{ '\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""
PLAIN = TURNS.replace("BODY", "{{ m.content }}")
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_CALLS = """{% for c in m.tool_calls or [] %}\
{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"""

# Results that follow each other share one turn, so a message's text depends on the next.
QWEN2 = (
    _TOOLS
    + """{% for m in messages %}{% if m.role == 'tool' %}\
{{ '<|im_start|>results\n' if loop.previtem.role != 'tool' }}({{ m.content }})\
{{ '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}\
{% elif m.role in ('system', 'user', 'assistant') %}<|im_start|>{{ m.role + '\n' + m.content }}"""
    + _CALLS
    + """{{ '<|im_end|>\n' }}{% endif %}{% endfor %}\
{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""
)

# Reasoning is kept only since the user's last message, and the last answer always has the block.
QWEN3 = (
    """{% set seen = namespace(question=0) %}{% for m in messages %}\
{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}"""
    + _TOOLS
    + TURNS.replace(
        "BODY",
        """{% set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}\
{% set why = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}\
{% if m.role == 'assistant' and loop.index > seen.question and (why or loop.last) %}\
<think>{{ why | trim }}</think>{% endif %}{{ parts[-1] }}"""
        + _CALLS,
    )
    + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
)

# Content is trimmed, a call takes its place and has its own end, and results are written as JSON.
LLAMA3 = _TOOLS + TURNS.replace(
    "BODY<|im_end|>",
    "{% if 'tool_calls' in m %}" + _CALLS + "<file_sep>{% else %}"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|im_end|>{% endif %}",
)

# Tools move to the last question, the system message shows only in a prompt, and roles alternate.
MISTRAL = (
    """{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}\
{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}\
{{ raise_exception('Roles must alternate') if not loop.first and loop.previtem.role == 'user' }}\
{% if m is sameas last %}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}\
{% endif %}Q {{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}\
{{ m.content }} A{% elif m.role == 'tool' %}({{ m.content }}){% else %} {{ m.content }}"""
    + _CALLS
    + "<|im_end|>{% endif %}{% endfor %}"
)

# The prompt opens the reasoning, which is cut from every answer. Arguments must be JSON text.
DEEPSEEK = (
    TURNS.replace(
        "BODY",
        "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}",
    )
    + "{{ '<think>\n' if add_generation_prompt and not quick }}"
)


@functools.cache
def smol():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def says(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(name, arguments, **fields):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return says(None, tool_calls=[call], **fields)


def marked(conversations, tokenizer=None, **options):
    """Each document's text, with turns as [role:content] and what trains «between these marks»."""
    tokenizer = smol() if tokenizer is None else tokenizer
    chats, texts = js.tokenize_chats(conversations, tokenizer, **options), []
    for ids, labels in zip(chats["input_ids"], chats["labels"], strict=True):
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
        text = "".join(
            ("«{}»" if trains else "{}").format(tokenizer.decode([token for token, _ in run]))
            for trains, run in runs
        )
        texts.append(
            text.replace("<|im_start|>", "[").replace("<|im_end|>", "]").replace("\n", ":")
        )
    return texts
