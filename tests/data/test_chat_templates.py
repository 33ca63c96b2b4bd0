import random

import pytest

from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.errors import UserError

TURNS = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
# An earlier turn changes when a later one is added, as in Mistral's and Qwen 3's templates.
UNSTABLE = (
    "{% for m in messages %}{% if loop.last %}(last){% endif %}{% if m.role == 'assistant' %}"
    "{%- generation -%} {{ m.content | trim }}</s> {%- endgeneration %}"
    "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
)


def chatting(template, rule="masks"):
    return ByteTokenizer().with_options(
        chat_template=template, named_tokens={"eos_token": "</s>"}, special_tokens=rule
    )


def conversation(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize("template", [TURNS, UNSTABLE])
def test_the_mask_holds_exactly_the_replies_and_their_ends(template):
    tokenizer, rng = chatting(template), random.Random(0)
    words = ["[assistant] ", "</s>", "é", " ", "\n", "a", "]", "{{ 1 }}"]
    for _ in range(100):
        texts = ["".join(rng.choices(words, k=rng.randrange(4))) for _ in range(rng.randint(1, 5))]
        ids, is_reply = tokenizer.encode_chat(conversation(*texts))
        replies = [i for text in texts[1::2] for i in [*tokenizer.encode(text.strip()), 1]]
        assert ids[is_reply].tolist() == replies


def test_a_prompt_ends_where_the_reply_begins():
    ids, is_reply = chatting(TURNS).encode_chat(conversation("Hi"), reply=True)
    assert ByteTokenizer().decode(ids) == "[user] Hi\n[assistant] "
    assert not is_reply.any()


@pytest.mark.parametrize(("rule", "ends"), [("masks", 1), ("all", 2)])
def test_a_message_follows_the_rule_for_special_tokens(rule, ends):
    ids, _ = chatting(TURNS, rule).encode_chat(conversation("a</s>b"))
    assert ids.tolist().count(1) == ends


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, conversation("a"), "has no chat template"),
        (TURNS, "a", "a list of messages"),
        (TURNS, [{"content": "a"}], "message 1 has no role"),
        (TURNS, conversation("a", None), "message 2 has no text"),
        ("{{ raise_exception('Roles must alternate') }}", conversation("a"), "must alternate"),
        (TURNS, conversation("caf\udce9"), "not valid UTF-8"),
        ("{% for %}", conversation("a"), "template failed"),
        ("{{ messages.append(1) }}", conversation("a"), "unsafe"),
    ],
)
def test_refusals(template, messages, message):
    with pytest.raises(UserError, match=message):
        chatting(template).encode_chat(messages)


def test_the_date_in_a_template_does_not_change_the_tokens_to_train_on():
    tokenizer = chatting("{{ strftime_now('%Y') }}" + TURNS)
    ids, _ = tokenizer.encode_chat(conversation("a", "b"))
    assert tokenizer.decode(ids).startswith("2025")
