"""Jinja's sandbox, with limits on a render's time and on what it builds.

Renders run outside the main thread, where no signal arrives. So the checks are compiled into the
template, and an operation that could take long by itself is sized before it starts.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

TIME_LIMIT_S = 2.0
"""Processor time for a short chat. Waiting on a busy machine does not count."""
SIZE_LIMIT = 16_000_000
"""Characters for a short chat: in any one value, and in all that is written or collected."""

# Each of these earns a chat the time limit once more.
_MESSAGES_PER_LIMIT, _CHARACTERS_PER_LIMIT = 400, 10_000_000
# A message is written once more for each macro that it passes through.
_COPIES_OF_INPUT = 16
_INTEGER_BITS = 16_384
_ITEM_SIZE = 8
_SIZED_BY_A_NUMBER = frozenset(
    {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill"}
)


class LimitError(TemplateError):
    """A render ran out of time or of room."""


class _Budget:
    __slots__ = ("_deadline", "_next_look", "_room", "_seconds", "_size")

    def __init__(self, seconds: float, size: int) -> None:
        self._seconds = seconds
        self._size = self._room = size
        self._deadline = time.thread_time() + seconds
        self._next_look = time.monotonic() + seconds

    def check_time(self) -> None:
        # The thread's clock costs a system call, and cannot run ahead of the wall clock.
        if time.monotonic() > self._next_look:
            left = self._deadline - time.thread_time()
            if left <= 0:
                raise LimitError(f"it did not finish within {self._seconds:.2g} s")
            self._next_look = time.monotonic() + left

    def allow(self, size: int) -> None:
        """For a value that replaces its parts, as text does that grows in a loop."""
        if size > self._size:
            self._refuse()
        self.check_time()

    def spend(self, size: int) -> None:
        """For a value that may be kept beside all the others."""
        self._room -= size
        if self._room < 0:
            self._refuse()

    def _refuse(self) -> NoReturn:
        raise LimitError(f"it built more than {self._size:,} characters")


# Unset while compiling, so that Jinja's attempts to fold checked constants fail and are dropped.
_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> Template:
    environment = _Environment()
    tree = _AddChecks().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def run_template(template: Template, names: Mapping[str, Any]) -> str:
    size = _size_of(dict(names))
    shares = 1 + len(names["messages"]) / _MESSAGES_PER_LIMIT + size / _CHARACTERS_PER_LIMIT
    token = _budget.set(_Budget(TIME_LIMIT_S * shares, SIZE_LIMIT + _COPIES_OF_INPUT * size))
    try:
        return template.render(names)
    finally:
        _budget.reset(token)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters["tojson"] = _to_json
        self.filters = {name: _checked(name, run) for name, run in self.filters.items()}
        self.filters |= {check.__name__: check for check in (_step, _kept, _text, _concatenated)}
        self.globals["raise_exception"] = _raise_exception
        self.globals["dict"] = lambda *pairs, **items: _kept(dict(*pairs, **items))
        # It writes as much filler as it is asked for, in one call.
        del self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A namespace holds only what the template put there. Jinja's checks take ten times as long
        # as the read, and some templates read one for every pair of messages.
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+" and isinstance(left, (str, bytes)):
            text = left + right
            budget.allow(len(text))
            return text
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**":
                _allow_integer((left.bit_length() - 1) * right)
            elif operator == "*":
                _allow_integer(left.bit_length() + right.bit_length())
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int) and isinstance(repeated, str | bytes | list | tuple):
                budget.spend(max(times, 0) * _size_of(repeated))
        elif operator == "+" and isinstance(left, list | tuple):
            # The longer list is paid for already, and sizing it on each append would be quadratic.
            budget.spend(_size_of(min(left, right, key=len)))
        elif operator == "%" and isinstance(left, str):
            _foresee("format", left, right if isinstance(right, tuple) else (right,))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        _budget.get().check_time()
        # Jinja hands out `str.format` inside a wrapper.
        subject = getattr(getattr(callee, "__dict__", {}).get("__wrapped__", callee), "__self__", 0)
        if isinstance(subject, str):
            if callee.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _foresee("join", args[0], (subject,))
            else:
                _foresee(callee.__name__, subject, (*args, *kwargs.values()))
        return super().call(context, callee, *args, **kwargs)


class _AddChecks(NodeTransformer):
    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through(_step, nodes.Const(None))))
            node.test = node.test and _through(_step, node.test)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through(_text, piece) for piece in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _through(_concatenated, nodes.Tuple(node.nodes, "load"))
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            is_target = getattr(node, "ctx", "load") != "load"
            if not is_target and node.find(nodes.Name):
                return _through(_kept, node)
        return node


def _through(check: Callable[[Any], Any], value: nodes.Node) -> nodes.Filter:
    """A filter is the one kind of call that the sandbox does not slow down."""
    return nodes.Filter(value, check.__name__, [], [], None, None, lineno=value.lineno or 1)


def _step(value: object) -> object:
    _budget.get().check_time()
    return value


def _kept(value: object) -> object:
    _budget.get().spend(_size_of(value))
    return value


def _text(value: object) -> str:
    text = str(value)
    _budget.get().spend(len(text))
    return text


def _concatenated(values: tuple[object, ...]) -> str:
    texts = [str(value) for value in values]
    _budget.get().allow(sum(map(len, texts)))
    return "".join(texts)


def _checked(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters take Jinja's own state before their subject.
    at = int(hasattr(run, "jinja_pass_arg"))

    @wraps(run)
    def checked(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if name == "join" and isinstance(args[at], Iterator):
            args = (*args[:at], list(args[at]), *args[at + 1 :])
        _foresee(name, args[at], (*args[at + 1 :], *kwargs.values()))
        result = run(*args, **kwargs)
        budget.allow(len(result) if isinstance(result, str) else 0)
        return result

    return checked


def _foresee(name: str, subject: Any, arguments: tuple[Any, ...]) -> None:
    """Refuse a filter or a string method whose result would dwarf what it is given."""
    budget = _budget.get()
    if name == "replace" and len(arguments) > 1:
        text, old, new = map(str, (subject, *arguments[:2]))
        budget.allow(len(text) + text.count(old) * (len(new) - len(old)))
    elif name == "join" and arguments:
        budget.allow(len(subject) * len(str(arguments[0])))
    elif name == "format":
        widths = [int(width) for width in re.findall(r"[%:][^\s%{}\d]{0,3}(\d+)", str(subject))]
        if re.search(r"%\W?\*|:[^\s{}]*\{", str(subject)):
            widths += [abs(value) for value in arguments if isinstance(value, int)]
        budget.spend(sum(widths))
    elif name == "round":
        _allow_integer(max((abs(n) for n in arguments if isinstance(n, int)), default=0))
    elif name in _SIZED_BY_A_NUMBER:
        width = max((value for value in arguments if isinstance(value, int)), default=0)
        repeats = {"indent": "\n", "expandtabs": "\t"}.get(name)
        budget.spend(max(width, 0) * (1 + str(subject).count(repeats) if repeats else 1))


def _allow_integer(bits: int) -> None:
    if bits > _INTEGER_BITS:
        raise LimitError(f"it built a number of more than {_INTEGER_BITS:,} bits")


def _size_of(value: object) -> int:
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, dict):
        value = (*value, *value.values())
    if isinstance(value, list | tuple):
        return _ITEM_SIZE * len(value) + sum(map(_size_of, value))
    return 0


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        # In transformers, what is set inside the block stays inside it.
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
