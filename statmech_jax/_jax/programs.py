"""A traced program, in one form for every version of JAX."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.core import eval_jaxpr
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import PyTree

Atom = Var | Literal
Axes = Sequence[tuple[str, int]]
"""The names and lengths of the `vmap` axes inside which a program will run."""
_Item = TypeVar("_Item")
_CALLS = ("jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2")
_NO_SOURCE = DebugInfo("one equation", "apply", None, None)


@dataclass(frozen=True, eq=False)
class Program:
    """A list of equations, which `dataclasses.replace` rewrites.

    JAX 0.10 has two classes for this, with and without constants. Later versions have one, whose
    inputs change their role when it is rewritten. Only this class touches either.

    Attributes:
        constants: The values that it closes over, traced ones too.
        source: The function that it was traced from.
    """

    constants: Mapping[Var, Any]
    invars: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Atom]
    source: DebugInfo

    @staticmethod
    def of(jaxpr: Any) -> "Program":
        """That of a jaxpr of any kind."""
        constants = dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))
        return Program(constants, jaxpr.invars, jaxpr.eqns, jaxpr.outvars, jaxpr.debug_info)

    def __call__(self, *arguments: Any) -> list[Any]:
        return eval_jaxpr(self._jaxpr, (), *self.constants.values(), *arguments)

    def interpret(
        self,
        step: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
        arguments: Sequence[Any],
        constant: Callable[[Any], Any] = lambda value: value,
    ) -> list[Any]:
        """Its results in another arithmetic, in which `step` gives those of one equation."""
        known = {variable: constant(value) for variable, value in self.constants.items()}
        known |= zip(self.invars, arguments, strict=True)
        read = lambda atom: constant(atom.val) if isinstance(atom, Literal) else known[atom]
        for equation in self.pruned(effects=False).eqns:
            results = step(equation, [*map(read, equation.invars)])
            known |= zip(equation.outvars, results, strict=True)
        return [*map(read, self.outvars)]

    @cached_property
    def _jaxpr(self) -> Jaxpr:
        inputs, source = [*self.constants, *self.invars], self.source.with_unknown_names()
        return Jaxpr((), inputs, self.outvars, self.eqns, debug_info=source)

    @property
    def example(self) -> list[jax.ShapeDtypeStruct]:
        """Stand-ins for its arguments."""
        return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.invars]  # type: ignore

    def opened(self) -> "Program":
        """The program that takes its constants as its first arguments."""
        return replace(self, constants={}, invars=[*self.constants, *self.invars])

    def pruned(self, effects: bool = True) -> "Program":
        """The program without the equations that neither its outputs nor its `effects` need."""
        needed, kept = variables(self.outvars), []
        for equation in reversed(self.eqns):
            if (effects and equation.effects) or needed.intersection(equation.outvars):
                kept.append(equation)
                needed |= variables(equation.invars)
        return replace(self, eqns=kept[::-1])

    def inlined(self) -> "Program":
        """The program with its jitted calls written out."""
        equations: list[JaxprEqn] = []
        outputs = _inline(self, {v: v for v in (*self.constants, *self.invars)}, equations)
        return replace(self, eqns=equations, outvars=outputs)

    def spliced(self, inputs: Sequence[Atom], outputs: Sequence[Var]) -> list[JaxprEqn]:
        """Its equations, for a place in another program. None may read one of its outputs."""
        equations: list[JaxprEqn] = []
        own = _inline(self, dict(zip(self.invars, inputs, strict=True)), equations)
        names = dict(zip(own, outputs, strict=True))
        return [e.replace(outvars=[names.get(v, v) for v in e.outvars]) for e in equations]

    def reached(self, inputs: Sequence[bool]) -> list[bool]:
        """Which outputs depend on the marked inputs."""
        marked = set(compress(self.invars, inputs))
        for equation in self.eqns:
            if marked & variables(equation.invars):
                marked.update(equation.outvars)
        return [isinstance(atom, Var) and atom in marked for atom in self.outvars]

    def walk(self, enters: Callable[[JaxprEqn], bool] = lambda _: True) -> Iterator[JaxprEqn]:
        """Its equations, and those inside each call, loop or branch that it `enters`."""
        for equation in self.eqns:
            yield equation
            for inner in subprograms(equation).values() if enters(equation) else ():
                yield from inner.walk(enters)

    def differentiated(self, primitive: str) -> list[JaxprEqn]:
        """Its operations of one kind, outside the functions with a derivative rule."""
        equations = self.walk(lambda call: not has_own_rule(call))
        return [equation for equation in equations if equation.primitive.name == primitive]


def trace_program(
    function: Callable[..., PyTree], *example: PyTree, axes: Axes = ()
) -> tuple[Program, PyTree]:
    """`function` on the leaves of arguments like `example`, and the shapes that it returns."""
    jaxpr, shapes = jax.make_jaxpr(function, axis_env=axes, return_shape=True)(*example)
    return Program.of(jaxpr), shapes


def subprograms(equation: JaxprEqn) -> dict[tuple[str, int], Program]:
    """The programs inside a call, a loop or a branch, by their parameter and their place in it."""
    return {
        (name, place): Program.of(part)
        for name, value in equation.params.items()
        for place, part in enumerate(value if isinstance(value, tuple) else (value,))
        if hasattr(part, "eqns")
    }


def apply(equation: JaxprEqn, *operands: Any) -> list[Any]:
    """The results of one equation."""
    inputs = [Var(atom.aval) for atom in equation.invars]
    alone = equation.replace(invars=[*inputs])
    return Program({}, inputs, [alone], equation.outvars, _NO_SOURCE)(*operands)


def label(equation: JaxprEqn) -> str:
    """The name of an operation, or of a function of JAX or of ours with its own derivative rule.

    A user's function may have any name, so it is known only by its program.
    """
    if equation.primitive.name == "call_hi_primitive":  # from JAX 0.12 on
        return type(equation.params["_prim"]).__name__
    if not has_own_rule(equation):
        return equation.primitive.name
    source = next(iter(subprograms(equation).values())).source
    return "custom" if is_users(source.func_filename) else source.func_name


def scan_parts(scan: JaxprEqn, operands: list[_Item]) -> tuple[list[_Item], ...]:
    """The operands of a `scan`: those that stay fixed, its first carry, and its rows."""
    (body,) = subprograms(scan).values()
    alike = lambda ours, its: sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(ours, its, strict=True)
    )
    whole, carried = alike(scan.invars, body.invars), alike(scan.outvars, body.outvars)
    return operands[: whole - carried], operands[whole - carried : whole], operands[whole:]


def carried(scan: JaxprEqn, operands: list[bool]) -> list[bool]:
    """Which entries of a `scan`'s carry come to depend on the marked operands."""
    (body,) = subprograms(scan).values()
    fixed, carry, rows = scan_parts(scan, operands)
    for _ in carry:
        carry = [*map(max, carry, body.reached([*fixed, *carry, *rows]))]
    return carry


def variables(atoms: Sequence[Atom]) -> set[Var]:
    """Those of `atoms` that are no literals."""
    return {atom for atom in atoms if isinstance(atom, Var)}


def has_own_rule(equation: JaxprEqn) -> bool:
    """Whether it calls a function with a custom derivative rule."""
    return equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def is_call(equation: JaxprEqn) -> bool:
    """Whether it only runs the one program inside it on its operands."""
    return equation.primitive.name in _CALLS or has_own_rule(equation)


def is_within(equation: JaxprEqn, scope: str) -> bool:
    """Whether it was traced in a `jax.named_scope`, or is a derivative of something that was."""
    return scope in str(equation.source_info.name_stack)


def is_ours(file: str | None) -> bool:
    """Whether a source file belongs to this package."""
    return Path(file or "").is_relative_to(Path(__file__).parents[1])


def is_users(file: str | None) -> bool:
    """Whether a source file belongs neither to this package nor to JAX."""
    return not (is_ours(file) or Path(file or "").is_relative_to(Path(jax.__file__).parent))


def simplified(
    function: Callable[..., PyTree], *example: PyTree, axes: Axes = ()
) -> Callable[..., PyTree]:
    """`function` for arguments like `example`, as one flat list of the operations that it needs.

    Most functions of `jax.numpy` are jitted, and JAX takes ten times as long to differentiate such
    a call as the operations in it. Custom derivative rules are kept.
    """
    program, shapes = trace_program(function, *example, axes=axes)
    flat, unflatten = program.inlined().pruned(), jax.tree.structure(shapes).unflatten
    return lambda *given: unflatten(flat(*jax.tree.leaves(given)))


def array_sizes(program: Program, nested: bool) -> Iterator[int]:
    """The size of each array that it computes; in loops and derivative rules if `nested`."""
    for equation in program.walk(lambda call: nested or call.primitive.name == "jit"):
        yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)


def repeated_operations(program: Program) -> float:
    """About how many operations its loops run, which for a `while` is taken to be infinite."""
    loops = [eqn for eqn in program.walk() if eqn.primitive.name in ("scan", "while")]
    body = lambda loop: sum(
        len([*inner.walk()]) + repeated_operations(inner) for inner in subprograms(loop).values()
    )
    return sum(loop.params.get("length", math.inf) * body(loop) for loop in loops)


def _within(call: JaxprEqn, equation: JaxprEqn) -> JaxprEqn:
    """An equation from inside a call, in the call's named scopes."""
    info = equation.source_info
    scopes = call.source_info.name_stack + info.name_stack
    return equation.replace(source_info=info.replace(name_stack=scopes))


def _inline(program: Program, scope: dict[Var, Atom], equations: list[JaxprEqn]) -> list[Atom]:
    """Append the equations of `program` with its jitted calls written out, and give its outputs."""
    read = lambda atoms: [scope[a] if isinstance(a, Var) else a for a in atoms]
    for equation in program.eqns:
        inputs = read(equation.invars)
        inner = Program.of(equation.params["jaxpr"]) if equation.primitive.name == "jit" else None
        if inner and not inner.constants:
            first = len(equations)
            outputs = _inline(inner, dict(zip(inner.invars, inputs, strict=True)), equations)
            if equation.source_info.name_stack:
                equations[first:] = [_within(equation, e) for e in equations[first:]]
        else:
            outputs = [Var(variable.aval) for variable in equation.outvars]
            equations.append(equation.replace(invars=inputs, outvars=outputs))
        scope.update(zip(equation.outvars, outputs, strict=True))
    return read(program.outvars)
