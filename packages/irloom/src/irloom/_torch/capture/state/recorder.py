"""Building the patterns of what a call reads, while it is traced."""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from irloom._torch.capture.state import parts
from irloom._torch.capture.state.authors import Author, author_of_class, author_of_globals
from irloom._torch.capture.state.patterns import (
    Composite,
    Constant,
    Number,
    Pattern,
    Table,
    Token,
    Weight,
    attributes_of,
    contents_of,
    signature,
)
from irloom._torch.private import is_wrapper

_SCALARS = frozenset({bool, bytes, str, types.NoneType, types.CodeType})
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "hooks" in name)
_MODULE_TABLES = (*_HOOK_TABLES, "_buffers", "_modules", "_parameters")
_TENSOR_FLAGS = frozenset({"_is_buffer", "_is_hf_initialized", "_is_param", "persistent"})
# Their methods read their attributes in code that is not watched.
_WRAPPED_CONTAINERS = (collections.UserDict, collections.UserList, collections.ChainMap)


class Unfollowed(BaseException):
    """The call does something that a graph cannot. The message says what.

    It is no `Exception`, so that the code that is being traced does not catch it.
    """


class Shared(BaseException):
    """An object was copied, and the call has now also reached the original, as through a global.

    `is` would tell the two apart, so the trace must start again and leave that object uncopied.
    """


class Recorder:
    """Containers are described whole when they are read. Attributes are described one by one.

    An object is `live` if the trace uses the object itself and not a copy. Nothing reports which
    attributes of such an object are read, so all those count whose `names` the code has mentioned.
    `uncopied` has the ids of the objects that must stay live, and gains any more that are found.
    """

    def __init__(self, uncopied: set[int]) -> None:
        self.uncopied = uncopied
        self.names = {"forward"}
        self.values: dict[Pattern, Any] = {}
        self.live: dict[Pattern, Author] = {}
        self.copied: set[Pattern] = set()
        self.roots: list[tuple[Any, Pattern]] = []  # reached without going through the module
        self.weights: dict[int, Weight] = {}
        self.live_code: set[types.CodeType] = set()
        self.protected: list[Pattern] = []  # the user's live containers and tables
        self.memoized: dict[Any, int] = {}  # functions under `lru_cache`, and their misses so far
        self._patterns: dict[int, Pattern] = {}
        self._tables: dict[int, Table] = {}
        self._namespaces: list[Table] = []
        self._unread_cells: collections.defaultdict[str, list[Composite]] = collections.defaultdict(
            list
        )
        self._reflects = False

    def describe(self, value: Any, name: str) -> Pattern:
        kind = type(value)
        if kind is int or kind is float:
            return Number(name, value)
        if kind in _SCALARS:
            return Constant(name, value)
        if (known := self._patterns.get(id(value))) is not None:
            return known
        pattern: Pattern
        if isinstance(value, torch.Tensor):
            pattern = self.weights[id(value)] = Weight(name, signature(value))
        elif isinstance(value, type | types.ModuleType) or _is_fixed_function(value):
            pattern = Constant(name, value)
        elif parts.has_parts(value):
            pattern = Composite(name, kind, not isinstance(value, parts.IMMUTABLE))
        else:
            pattern = Constant(name, value)
        self.values[pattern] = value
        if not isinstance(value, parts.IMMUTABLE):
            self._patterns[id(value)] = pattern
        if isinstance(pattern, Composite):
            self._describe_parts(pattern, value)
        elif isinstance(pattern, Weight) and not _TENSOR_FLAGS.issuperset(vars(value)):
            pattern.attributes = self._table(vars(value), name)
            self._open(pattern.attributes, Author.LIBRARY)
            if is_wrapper(value):
                self._read_all(pattern.attributes)
        elif isinstance(value, type):
            self._open_class(value)
        elif isinstance(value, types.ModuleType):
            self._open_module(value)
        elif isinstance(value, functools._lru_cache_wrapper) and _is_users(value.__wrapped__):
            self.memoized[value] = value.cache_info().misses
        return pattern

    def read(self, table: Table, key: Any) -> Pattern | None:
        """The pattern of an entry, or None if the table has no such entry."""
        if key not in table.entries:
            value = dict.get(self.values[table], key, parts.UNSET)
            if value is parts.UNSET:
                return None
            table.entries[key] = self.describe(value, f"{table.name}.{key}".lstrip("."))
        return table.entries[key]

    def read_cell(self, cell: Composite) -> Pattern:
        if not cell.fields:
            contents = parts.cell_contents(self.values[cell])
            cell.fields[parts.cell_contents] = self.describe(contents, cell.name)
        return cell.fields[parts.cell_contents]

    def read_global(self, namespace: dict[str, Any], name: str) -> None:
        if name == "_global_buffer_registration_hooks":  # export has a hook of its own there
            return
        author = author_of_globals(namespace)
        self.mention(name)
        if pattern := self.read(self._root_table(namespace, ""), name):
            self.expose(pattern, author)

    def read_root(self, value: Any, name: str) -> None:
        """Guard an object that the call reaches along no path that is recorded."""
        is_new = id(value) not in self._patterns
        pattern = self.describe(value, name)
        if not isinstance(pattern, Constant) and (is_new or pattern not in self.live):
            self.roots.append((value, pattern))
        self.expose(pattern, Author.USER)

    def mention(self, name: str) -> None:
        """Note that the code may be about to use an attribute or a variable of this name."""
        if name not in self.names:
            self.names.add(name)
            for table in self._namespaces[:]:
                self._expose_entries(table, [name])
            for cell in self._unread_cells.pop(name, ()):
                self.expose(self.read_cell(cell), self.live[cell])

    def reflect(self) -> None:
        """Note that the code may go through all the attributes of any of the user's objects."""
        self._reflects = True
        for pattern, author in list(self.live.items()):
            if isinstance(pattern, Composite) and author is Author.USER:
                self._close(pattern)

    def expose(self, pattern: Pattern, author: Author) -> None:
        """Note that the trace has the object itself, which `author`'s code keeps."""
        if isinstance(pattern, Constant):
            if author is Author.USER:
                self.require_inert(pattern)
            if isinstance(pattern, Number) and pattern.is_input:
                raise Unfollowed(f"forward reaches {pattern.name} in two ways")
            return
        if not isinstance(pattern, Composite) or pattern in self.live:
            return
        value = self.values[pattern]
        if pattern in self.copied:
            self.uncopied.add(id(value))
            raise Shared
        if author_of_class(pattern.kind) is Author.USER:
            author = Author.USER
        self.live[pattern] = author
        if isinstance(value, types.FunctionType):
            self.live_code.add(value.__code__)
            if value.__closure__:
                # Whoever defined a function owns its closure, wherever the function is kept.
                self._expose_cells(pattern, _is_users(value))
        if author is Author.USER and pattern.is_mutable and pattern.items is not None:
            self.protected.append(pattern)
        if pattern.attributes is not None:
            self._open(pattern.attributes, author)
            if isinstance(value, _WRAPPED_CONTAINERS) or (self._reflects and author is Author.USER):
                self._close(pattern)
        for part in (*(pattern.keys or ()), *(pattern.items or ()), *pattern.fields.values()):
            self.expose(part, author)

    def require_inert(self, pattern: Constant) -> None:
        if not parts.is_inert(pattern.value):
            kind = type(pattern.value).__name__
            raise Unfollowed(f"forward uses {pattern.name} ({kind}), whose state cannot be checked")

    def finish(self) -> None:
        """Drop what needs no guard."""
        for weight in self.weights.values():
            if weight.attributes is not None and not weight.attributes.entries:
                weight.attributes = None
        for pattern, author in self.live.items():
            is_librarys = author is not Author.USER and not pattern.name.endswith(_MODULE_TABLES)
            if is_librarys and isinstance(pattern, Composite):
                _let_grow(pattern)

    def _describe_parts(self, pattern: Composite, value: Any) -> None:
        name = pattern.name
        if isinstance(value, types.CellType):
            return  # its contents are described when they are read
        if isinstance(value, parts.CONTAINERS):
            keys, items = contents_of(value)
            if isinstance(value, dict):
                is_hooks = name.endswith(_HOOK_TABLES)
                pattern.keys = [(self._token if is_hooks else self.describe)(k, name) for k in keys]
                labels = [repr(k) if type(k) is str else str(n) for n, k in enumerate(keys)]
            else:
                labels = list(map(str, range(len(items))))
            pattern.items = [
                self.describe(item, _item_name(name, label))
                for label, item in zip(labels, items, strict=True)
            ]
        if parts.has_attributes(value):
            pattern.attributes = self._table(attributes_of(value), name)
        if isinstance(value, types.FunctionType):  # only the user's get new code, as on a reload
            pattern.fields_may_change = _is_users(value)
        for label, getter in parts.fields_of(value).items():
            if label != "__closure__":
                pattern.fields[getter] = self.describe(getter(value), f"{name}.{label}".rstrip("."))
            elif value.__closure__:
                cells = map(self.describe, value.__closure__, value.__code__.co_freevars)
                pattern.fields[getter] = Composite(name, tuple, False, list(cells))
                self.values[pattern.fields[getter]] = value.__closure__
        self.describe(type(value), type(value).__name__)

    def _token(self, key: Any, name: str) -> Pattern:
        return self._patterns.setdefault(-1 - key, Token(name))  # no object has a negative id

    def _table(self, table: dict[str, Any], name: str) -> Table:
        if id(table) not in self._tables:
            pattern = self._tables[id(table)] = Table(name, tuple(table), self.names)
            self.values[pattern] = table
        return self._tables[id(table)]

    def _root_table(self, table: dict[str, Any], name: str) -> Table:
        if id(table) not in self._tables:
            self.roots.append((table, self._table(table, name)))
        return self._tables[id(table)]

    def _open_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if (author := author_of_class(base)) is not Author.RUNTIME:
                members = parts.members_of(base)
                table = self._root_table(members, base.__name__)
                table.owner = base
                self._open(table, author)
                if author is Author.USER:  # code uses operators without naming their methods
                    special = [k for k, x in members.items() if _is_operator(k, x)]
                    self._expose_entries(table, special)

    def _open_module(self, module: types.ModuleType) -> None:
        author = author_of_globals(vars(module))
        if author is not Author.RUNTIME or module is torch:
            self._open(self._root_table(vars(module), module.__name__), author)

    def _open(self, table: Table, author: Author) -> None:
        """Read the entries of a live table whose names are mentioned, now and from now on."""
        if table not in self.live:
            self.live[table] = author
            self._namespaces.append(table)
            if author is Author.USER:
                self.protected.append(table)
            self._expose_entries(table, self.names.intersection(table.keys))

    def _read_all(self, table: Table) -> None:
        """A tensor subclass's own code runs unwatched, and may read any of its settings."""
        table.is_closed = True
        for key in table.keys:
            entry = self.read(table, key)
            if not (isinstance(entry, Composite) and dataclasses.is_dataclass(entry.kind)):
                continue
            if entry.attributes is not None and not entry.attributes.is_closed:
                self._read_all(entry.attributes)

    def _close(self, pattern: Composite) -> None:
        if (table := pattern.attributes) is not None:
            table.is_closed = True
            self._expose_entries(table, table.keys)

    def _expose_entries(self, table: Table, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self.values[table] and not _is_pythons(key) and (x := self.read(table, key)):
                self.expose(x, self.live[table])

    def _expose_cells(self, function: Composite, is_users: bool) -> None:
        closure: Any = function.fields[parts.CLOSURE]
        for name, cell in zip(
            self.values[function].__code__.co_freevars, closure.items, strict=True
        ):
            if cell in self.copied:
                self.uncopied.add(id(self.values[cell]))
                raise Shared
            if cell not in self.live:
                self.live[cell] = Author.USER if is_users else Author.LIBRARY
                if is_users and name not in self.names:
                    self._unread_cells[name].append(cell)
                else:
                    self.expose(self.read_cell(cell), self.live[cell])


def _let_grow(pattern: Composite) -> None:
    """A library's dictionaries and sets are registries and caches, which other models add to."""
    if issubclass(pattern.kind, dict):
        pairs = zip(pattern.keys or (), pattern.items or (), strict=True)
        entries = {key.value: item for key, item in pairs if isinstance(key, Constant)}
        pattern.registry = Table(pattern.name, (), frozenset(), entries)
    if issubclass(pattern.kind, dict | set):
        pattern.keys = pattern.items = None


def _is_users(function: Any) -> bool:
    return author_of_globals(getattr(function, "__globals__", {})) is Author.USER


def _is_fixed_function(value: Any) -> bool:
    """A library's function that closes over nothing but its class has no state to speak of."""
    return (
        type(value) is types.FunctionType
        and value.__code__.co_freevars in ((), ("__class__",))
        and not _is_users(value)
    )


def _is_operator(name: str, member: Any) -> bool:
    return name.startswith("__") and name != "__init__" and callable(member)


def _is_pythons(key: str) -> bool:
    return key in ("__dict__", "__builtins__", "__annotations__", "__spec__", "__loader__")


def _item_name(container: str, label: str) -> str:
    """`self._modules['norm']` is written `self.norm`."""
    owner, _, table = container.rpartition(".")
    if table in ("_modules", "_parameters", "_buffers"):
        return f"{owner}.{label[1:-1]}"
    return f"{container}[{label}]"
