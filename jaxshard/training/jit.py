"""`js.jit`: like `nnx.jit` with donation, but it does not walk the modules at every call.

The first call flattens the modules into a list of variables, and traces the function to learn which
of them it changes. A later call checks that no attribute was replaced, and reuses both.
"""

import collections
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import jax
import jax.extend
from flax import nnx
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxshard.core.edits import Attributes, is_node, read_value
from jaxshard.core.garbage import collector_paused
from jaxshard.core.trees import arrays_and_rest, is_variable
from jaxshard.sharding import options

P = ParamSpec("P")
R = TypeVar("R")
_Node = nnx.Pytree | nnx.Variable  # a module, an optimizer or a lone variable
_Options = Mapping[str, bool | int | float | str] | None
_Structure = tuple[nnx.GraphDef, PyTreeDef]  # of a list of nodes, and of their state

# Flax's accessors check the trace at every write, which costs more than launching the step.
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
) -> "Step[P, R] | Callable[[Callable[P, R]], Step[P, R]]":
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
    """The compiled function that `jit` returns."""

    def __init__(
        self, function: Callable[P, R], static_argnames: tuple[str, ...], compiler_options: _Options
    ) -> None:
        if is_node(getattr(function, "__self__", function)):
            raise ValueError(
                "js.jit of a module, or of its method, would keep the weights that it has now. "
                "Pass the module as an argument: js.jit(lambda model, x: model(x))."
            )
        functools.update_wrapper(self, function)
        self._function, self._static, self._options = function, static_argnames, compiler_options
        self._flattened: dict[tuple[int, ...], _FlatNodes] = {}  # by the nodes' ids
        self._programs: dict[Hashable, _Program] = {}
        self._structures: list[tuple[_Structure, list[object]]] = []

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if jax.extend.core.get_opaque_trace_state() != _outside_any_trace():
            return self._function(*args, **kwargs)  # the outer transform compiles it
        program, variables, arguments = self._prepare(args, kwargs)
        updated, not_donated, result = program.jitted(*arguments)
        list(map(_write, itertools.compress(variables, program.donates), updated))
        for index, value in not_donated.items():
            _write(variables[index], value)
        return result

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Traced:
        """As `jax.jit`'s, to look at the program. The modules may hold shapes for arrays."""
        program, _, arguments = self._prepare(args, kwargs)
        return program.jitted.trace(*arguments)

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def _prepare(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> tuple["_Program", list[nnx.Variable], tuple[list[PyTree], ...]]:
        """Returns the program for these arguments, their variables, and what to call it with."""
        static = {name: kwargs.pop(name) for name in self._static if name in kwargs}
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_node)
        are_nodes = tuple(map(is_node, leaves))
        flat = self._flat_nodes(list(itertools.compress(leaves, are_nodes)))
        inputs = [leaf for leaf, node in zip(leaves, are_nodes, strict=True) if not node]
        values = list(map(read_value, flat.variables))
        scalars, static_key = arrays_and_rest(static)  # NumPy's scalars count as arrays there
        key = (id(flat.structure), tree, are_nodes, static_key, *((x, x.dtype) for x in scalars))
        if (program := self._programs.get(key)) is None:

            def call(nodes: list[_Node], inputs: list[PyTree]) -> R:
                args, kwargs = jax.tree.unflatten(tree, _interleave(are_nodes, nodes, inputs))
                return self._function(*args, **kwargs, **static_key(scalars))

            call.__name__ = getattr(self._function, "__name__", "step")
            program = _compile(call, flat.structure, values, inputs, self._options)
            self._programs[key] = program
        donated = list(itertools.compress(values, program.donates))
        kept = list(itertools.compress(values, program.keeps))
        return program, flat.variables, (donated, kept, inputs)

    def _flat_nodes(self, nodes: list[_Node]) -> "_FlatNodes":
        """Flattens the nodes, unless they are unchanged since an earlier call."""
        key, cache = tuple(map(id, nodes)), self._flattened
        if (flat := cache.get(key)) is not None and flat.is_current():
            return flat
        structure, leaves = _flatten(nodes)
        attributes = Attributes(nodes)
        items = attributes.items
        # Equal structures become one object, so that a call need not compare them. A list or a dict
        # among the attributes has no hash and may be edited in place, so its items are kept too.
        if (structure, items) not in self._structures:
            self._structures.append((structure, items))
        structure, _ = self._structures[self._structures.index((structure, items))]
        flat = _FlatNodes(structure, leaves, attributes)
        if all(isinstance(node, nnx.Pytree) for node in nodes):  # a variable has no weak reference
            # The entry goes when any of the modules does, or it would keep their weights alive.
            flat.weakrefs = [weakref.ref(n, lambda _: cache.pop(key, None)) for n in nodes]
            cache[key] = flat
        return flat


class _Program(NamedTuple):
    jitted: jax.stages.Wrapped
    donates: list[bool]  # for each variable
    keeps: list[bool]  # the negation, computed once


class _FlatNodes:
    """Some nodes' structure and variables, which are valid until any attribute in them is set."""

    def __init__(self, structure: _Structure, leaves: list[PyTree], attributes: Attributes) -> None:
        self.structure, self.is_current = structure, attributes.are_current
        self.variables = [leaf if is_variable(leaf) else nnx.Variable(leaf) for leaf in leaves]
        self.weakrefs: list[weakref.ref] = []


def _interleave(choices: Iterable[bool], if_true: list[PyTree], if_false: list[PyTree]) -> PyTree:
    """Puts together again a list that was split in two by `choices`."""
    sources = iter(if_false), iter(if_true)
    return [next(sources[choice]) for choice in choices]


@functools.cache
def _outside_any_trace() -> object:
    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state()


def _same_arrays(first: PyTree, second: PyTree) -> bool:
    pairs = itertools.zip_longest(jax.tree.leaves(first), jax.tree.leaves(second))
    return all(itertools.starmap(operator.is_, pairs))


def _flatten(nodes: list[_Node]) -> tuple[_Structure, list[PyTree]]:
    """The structure, and the variables and bare arrays in it. Shared ones appear once."""
    graphdef, state = nnx.split(nodes)
    leaves = jax.tree.leaves(state, is_leaf=is_variable)
    return (graphdef, jax.tree.structure(state)), leaves


@collector_paused()
def _compile(
    call: Callable[[list[_Node], list[PyTree]], PyTree],
    structure: _Structure,
    values: list[PyTree],
    inputs: list[PyTree],
    more_options: _Options,
) -> _Program:
    """Traces the function once, to learn which variables it changes and so may donate."""
    graphdef, treedef = structure

    @functools.partial(jax.jit, inline=True)
    def changes(values: list[PyTree], inputs: list[PyTree]) -> tuple[dict[int, PyTree], PyTree]:
        """Returns the new values of the changed variables by index, and the call's result."""
        nodes = nnx.merge(graphdef, treedef.unflatten(jax.tree.leaves(values)))
        result = call(nodes, inputs)
        after, leaves = _flatten(nodes)
        new = [read_value(leaf) if is_variable(leaf) else leaf for leaf in leaves]
        pairs = enumerate(zip(new, values, strict=False))
        changed = {index: now for index, (now, was) in pairs if not _same_arrays(now, was)}
        if after != structure or not all(is_variable(leaves[index]) for index in changed):
            raise ValueError(
                f"{call.__name__} sets an attribute of a module, as model.train() or adding a "
                "layer does, and js.jit keeps only what changes in variables. Do that outside "
                "the function or on an nnx.clone, or use nnx.jit."
            )
        if {*map(id, nodes)} & {*map(id, jax.tree.leaves(result, is_node))}:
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

    def step(donated: list[PyTree], kept: list[PyTree], inputs: list[PyTree]) -> PyTree:
        values = _interleave(donates, donated, kept)
        changed, result = changes(values, inputs)
        # Inputs of other shapes may change other variables.
        updated = [changed.pop(i, values[i]) for i, donate in enumerate(donates) if donate]
        return updated, changed, result

    step.__name__ = step.__qualname__ = call.__name__
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(values))
    mesh = next((s.mesh for s in shardings if isinstance(s, jax.NamedSharding)), None)
    chosen = options.compiler_options(mesh) | dict(more_options or {})
    jitted = jax.jit(step, donate_argnums=0, compiler_options=chosen)
    return _Program(jitted, donates, [not donate for donate in donates])
