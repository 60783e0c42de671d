"""`jit` for a train step: it updates modules in place, without walking them at every call."""

import collections
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import jax
import jax.extend
from flax import nnx

from jaxshard.core.trees import is_array, is_variable
from jaxshard.sharding import options

P = ParamSpec("P")
R = TypeVar("R")
_Node = nnx.Pytree | nnx.Variable  # a module, an optimizer or a lone variable
_Options = Mapping[str, Any] | None

# Flax's accessors check the trace at every write, which costs more than launching the step.
_read = operator.attrgetter("_raw_value")
_write = vars(nnx.Variable)["_raw_value"].__set__


@overload
def jit(function: Callable[P, R], /) -> "Step[P, R]": ...
@overload
def jit(
    *, static_argnames: str | Sequence[str] = (), compiler_options: _Options = None
) -> Callable[[Callable[P, R]], "Step[P, R]"]: ...
def jit(
    function: Callable[P, R] | None = None,
    /,
    *,
    static_argnames: str | Sequence[str] = (),
    compiler_options: _Options = None,
) -> Any:
    """Compiles a function of models and optimizers, which it updates in place, like `nnx.jit`.

    The variables that the function changes are donated, and the others are left alone. A call
    costs the host about what `jax.jit` over a list of arrays does.

    Args:
        static_argnames: Arguments that are not traced. Pass them by name.
        compiler_options: For XLA, on top of `js.compiler_options` for the models' mesh.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    step = functools.partial(Step, static_argnames=names, compiler_options=compiler_options)
    return step if function is None else step(function)


class Step(Generic[P, R]):
    """What `jit` returns."""

    def __init__(
        self, function: Callable[P, R], static_argnames: tuple[str, ...], compiler_options: _Options
    ) -> None:
        if _is_node(getattr(function, "__self__", function)):
            raise ValueError(
                "js.jit of a module, or of its method, would keep the weights that it has now. "
                "Pass the module as an argument: js.jit(lambda model, x: model(x))."
            )
        functools.update_wrapper(self, function)
        self._function, self._static, self._options = function, static_argnames, compiler_options
        self._splits: dict[tuple[int, ...], _Split] = {}  # by the identities of the modules
        self._programs: dict[Hashable, _Program] = {}
        self._structures: list[tuple[Any, list[Any]]] = []

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if jax.extend.core.get_opaque_trace_state() != _outside_any_trace():
            return self._function(*args, **kwargs)  # the outer transform compiles it
        program, variables, arguments = self._prepare(args, kwargs)
        updated, others, result = program.jitted(*arguments)
        list(map(_write, itertools.compress(variables, program.donates), updated))
        for index, value in others.items():
            _write(variables[index], value)
        return result

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Traced:
        """As `jax.jit`'s, to look at the program. The modules may hold shapes for arrays."""
        program, _, arguments = self._prepare(args, kwargs)
        return program.jitted.trace(*arguments)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple["_Program", list[nnx.Variable], tuple[Any, ...]]:
        static = tuple((name, kwargs.pop(name)) for name in self._static if name in kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_node)
        is_node = tuple(map(_is_node, leaves))
        split = self._split(list(itertools.compress(leaves, is_node)))
        inputs = [leaf for leaf, node in zip(leaves, is_node, strict=True) if not node]
        values = list(map(_read, split.variables))
        kinds = tuple(type(value) for _, value in static)  # since 1 == 1.0
        key: Any = (id(split.structure), tree, is_node, static, kinds)
        if (program := self._programs.get(key)) is None:

            def call(nodes: Iterable[_Node], inputs: Iterable[Any]) -> R:
                sources = iter(inputs), iter(nodes)
                args, kwargs = jax.tree.unflatten(tree, (next(sources[node]) for node in is_node))
                return self._function(*args, **kwargs, **dict(static))

            call.__name__ = getattr(self._function, "__name__", "step")
            program = _compile(call, split.structure, values, inputs, self._options)
            self._programs[key] = program
        donated = list(itertools.compress(values, program.donates))
        kept = list(itertools.compress(values, program.keeps))
        return program, split.variables, (donated, kept, inputs)

    def _split(self, nodes: list[_Node]) -> "_Split":
        key = tuple(map(id, nodes))
        if (split := self._splits.get(key)) is not None and split.is_current():
            return split
        structure, leaves = _flatten(nodes)
        plain: list[Any] = []
        views = list(_contents(nodes, set(), plain))
        # Equal structures become one object, so that a call need not compare them. A list or a dict
        # among the attributes has no hash and may be edited in place, so its items are kept too.
        if (structure, plain) not in self._structures:
            self._structures.append((structure, plain))
        structure, _ = self._structures[self._structures.index((structure, plain))]
        split = _Split(structure, leaves, views, [*itertools.chain(*views), _END])
        if all(isinstance(node, nnx.Pytree) for node in nodes):  # a variable has no weak reference
            # Forgotten with any of the modules, or a deleted model's weights would stay.
            splits = self._splits
            split.owners.extend(weakref.ref(n, lambda _: splits.pop(key, None)) for n in nodes)
            splits[key] = split
        return split


class _Program(NamedTuple):
    jitted: Any
    donates: list[bool]  # for each variable
    keeps: list[bool]


_END = object()


class _Split:
    """Some modules' structure and variables, which hold until an attribute is set on any part."""

    def __init__(
        self, structure: Any, leaves: list[Any], views: list[Iterable[Any]], seen: list[Any]
    ) -> None:
        self.structure, self._views, self._seen = structure, views, seen
        self.variables = [leaf if is_variable(leaf) else nnx.Variable(leaf) for leaf in leaves]
        self.owners: list[weakref.ref] = []

    def is_current(self) -> bool:
        return all(map(operator.is_, itertools.chain(*self._views, (_END,)), self._seen))


def _is_node(value: object) -> bool:
    return isinstance(value, _Node)


@functools.cache
def _outside_any_trace() -> object:
    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state()


def _contents(parts: Iterable[Any], visited: set[int], plain: list[Any]) -> Iterator[Iterable[Any]]:
    """Live views of every attribute and item in these parts. `plain` gets the lists' and dicts'."""
    for part in parts:
        view: Iterable[Any]
        if id(part) in visited:
            continue
        visited.add(id(part))
        if is_variable(part):
            yield part._var_metadata.values()
            continue
        if isinstance(part, nnx.Pytree):
            view = vars(part).values()
        elif isinstance(part, nnx.State):
            view = part.raw_mapping.values()
        elif isinstance(part, dict):
            view = part.values()
            plain.append([*part])
            yield part.keys()
        elif isinstance(part, list | tuple):
            view = part
        else:
            continue
        if isinstance(part, dict | list):
            plain.append([each for each in view if _holds_no_array(each)])
        if not isinstance(view, tuple):
            yield view
        yield from _contents(view, visited, plain)


def _holds_no_array(tree: Any) -> bool:
    return not any(is_array(leaf) or _is_node(leaf) for leaf in jax.tree.leaves(tree, _is_node))


def _same_arrays(first: Any, second: Any) -> bool:
    pairs = itertools.zip_longest(jax.tree.leaves(first), jax.tree.leaves(second))
    return all(itertools.starmap(operator.is_, pairs))


def _flatten(nodes: list[_Node]) -> tuple[Any, list[Any]]:
    """The structure, and the variables and bare arrays in it. Shared ones appear once."""
    graphdef, state = nnx.split(nodes)
    leaves = jax.tree.leaves(state, is_leaf=is_variable)
    return (graphdef, jax.tree.structure(state)), leaves


def _compile(
    call: Callable[[Any, Any], Any],
    structure: Any,
    values: list[Any],
    inputs: list[Any],
    more_options: _Options,
) -> _Program:
    """Traces the function once, to learn which variables it changes and so may donate."""
    graphdef, state = structure

    @functools.partial(jax.jit, inline=True)
    def changes(values: list[Any], inputs: list[Any]) -> tuple[dict[int, Any], Any]:
        nodes = nnx.merge(graphdef, state.unflatten(jax.tree.leaves(values)))
        result = call(nodes, inputs)
        after, leaves = _flatten(nodes)
        new = [_read(leaf) if is_variable(leaf) else leaf for leaf in leaves]
        pairs = enumerate(zip(new, values, strict=False))
        changed = {index: now for index, (now, was) in pairs if not _same_arrays(now, was)}
        if after != structure or not all(is_variable(leaves[index]) for index in changed):
            raise ValueError(
                f"{call.__name__} sets an attribute of a module, as model.train() or adding a "
                "layer does, and js.jit keeps only what changes in variables. Do that outside "
                "the function or on an nnx.clone, or use nnx.jit."
            )
        if {*map(id, nodes)} & {*map(id, jax.tree.leaves(result, _is_node))}:
            raise ValueError(
                f"{call.__name__} returns a module that it was given, which would come back as a "
                "copy. js.jit updates it in place, so leave it out of the result."
            )
        return changed, result

    changed = changes.eval_shape(values, inputs)[0]
    donates = [index in changed for index in range(len(values))]
    holders = collections.Counter(id(value) for value in values if isinstance(value, jax.Array))
    if any(holders[id(values[index])] > 1 for index in changed):
        raise ValueError(
            f"{call.__name__} changes an array that two variables share, as after nnx.clone, and "
            "donating it would delete both. Make the copy with js.copy_model."
        )

    def step(donated: list[Any], kept: list[Any], inputs: list[Any]) -> Any:
        sources = iter(kept), iter(donated)
        values = [next(sources[donate]) for donate in donates]
        changed, result = changes(values, inputs)
        # Inputs of other shapes may change other variables.
        updated = [changed.pop(i, values[i]) for i, donate in enumerate(donates) if donate]
        return updated, changed, result

    step.__name__ = step.__qualname__ = call.__name__
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(values))
    mesh = next((each.mesh for each in shardings if isinstance(each, jax.NamedSharding)), None)
    chosen = options.compiler_options(mesh) | dict(more_options or {})
    jitted = jax.jit(step, donate_argnums=0, compiler_options=chosen)
    return _Program(jitted, donates, [not donate for donate in donates])
