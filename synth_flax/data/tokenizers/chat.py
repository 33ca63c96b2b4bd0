"""A chat model's template, which is Jinja from a stranger and so runs in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np

from synth_flax.errors import UserError

Messages = Sequence[Mapping[str, Any]]

# Unicode sets these two aside for a program's own use.
_CUT, _PLACEHOLDER = "\ufdd0", "\ufdd1"
# Some templates write the date. Tokens to train on must not change from day to day.
_TRAINING_DATE = datetime.datetime(2025, 1, 1)
# Some templates mark the replies with a tag that Jinja lacks. We find them without it.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


@dataclasses.dataclass(frozen=True)
class Template:
    """Turns conversations into ids.

    Attributes:
      variables: what the template may refer to, such as `eos_token`.
      end_tokens: the texts that end a reply.
      plain_tokens: the special tokens that stay plain text within a message.
    """

    source: str
    variables: Mapping[str, str]
    end_tokens: Sequence[str]
    plain_tokens: Sequence[str]

    def encode(
        self, messages: Messages, reply: bool, read: Callable[[str], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which belong to replies. `read` must read every special token."""

        def encode(text: str) -> np.ndarray:
            return np.concatenate([read(part) for part in text.split(_CUT)])

        messages = [self._protected(message) for message in _checked(messages)]
        text = self._render(messages, reply)
        ids = encode(text)
        is_reply = np.zeros(len(ids), bool)
        for span in self._replies(messages, reply, text):
            start, stop = (_common_length(encode(text[:edge]), ids) for edge in span)
            is_reply[start:stop] = True
        return ids, is_reply

    def _protected(self, message: dict[str, Any]) -> dict[str, Any]:
        """Cuts each special token in two, so that a message cannot end its turn or forge one."""
        cut = any_of(self.plain_tokens).sub(
            lambda found: found[0][0] + _CUT + found[0][1:], message.get("content", "")
        )
        return message | {"content": cut}

    def _replies(self, messages: Messages, reply: bool, text: str) -> Iterator[tuple[int, int]]:
        """Where in the text each reply is, up to and with its end token."""
        contents = [self._content(messages, reply, text, i) for i in range(len(messages))]
        neighbours = itertools.pairwise([*contents, (len(text), len(text))])
        for message, ((start, stop), (following, _)) in zip(messages, neighbours, strict=True):
            if message["role"] == "assistant":
                end = any_of(self.end_tokens).search(text, stop, following)
                yield start, end.end() if end else stop

    def _content(self, messages: Messages, reply: bool, text: str, index: int) -> tuple[int, int]:
        """A message is where the text changes with it, as templates may trim or rewrite it."""
        changed = [*messages]
        changed[index] = {**messages[index], "content": _PLACEHOLDER}
        whole, other = _code_points(text), _code_points(self._render(changed, reply))
        start = _common_length(whole, other)
        return start, len(text) - _common_length(whole[start:][::-1], other[start:][::-1])

    def _render(self, messages: Messages, reply: bool) -> str:
        date = datetime.datetime.now() if reply else _TRAINING_DATE
        others = {"tools": None, "documents": None, "strftime_now": date.strftime}
        try:
            return _compiled(self.source).render(
                self.variables, messages=messages, add_generation_prompt=reply, **others
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, OverflowError) as error:
            raise UserError(f"the model's chat template failed: {error}") from None


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches and captures the longest of the texts, and nothing if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _checked(messages: Messages) -> Iterator[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError('a chat is a list of messages such as {"role": "user", "content": "Hi"}')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise UserError(f"message {number} has no role")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise UserError(f"message {number} has no text as its content")
        # A table gives every message the keys of all, and fills the gaps with nulls.
        yield {key: value for key, value in message.items() if value is not None}


@functools.lru_cache
def _compiled(source: str) -> jinja2.Template:
    """With the settings and helpers that templates written for `transformers` rely on."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    return sandbox.from_string(
        _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], source)
    )


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
