"""Translates a chain into the statements of an exported C function."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from tilewright.codegen.c.bundle import WRONG_ARGUMENT, Bundle, ModuleCall
from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.ir.index import Atom, Index
from tilewright.runtime.instructions import Allocate, Assign, Copy, Instructions, Invoke, Read, Require, Reserve, When

_FUNCTIONS = {"*": "tw_times", "//": "tw_quotient", "%": "tw_remainder", "min": "tw_least", "max": "tw_greatest"}


class ChainTranslator:
    """Writes a chain's instructions in C, and adds what they need to a bundle.

    `formals` has the C for each of the chain's sizes, inputs and results.
    """

    def __init__(self, bundle: Bundle, calls: Sequence[ModuleCall], formals: Mapping[str, str]) -> None:
        self._bundle = bundle
        self._calls = calls
        self._texts = {name: f"(intptr_t){formal}" for name, formal in formals.items()}
        self._late = {name: formal for name, formal in formals.items() if formal in bundle.allocated}
        self._names = Identifiers()

    def statements(self, body: Instructions) -> Iterator[str]:
        """Yields the lines of some instructions."""
        bundle = self._bundle
        for instruction in body:
            match instruction:
                case Assign(name, value):
                    yield f"{self._variable(name)} = {self.text(value)};"
                case Read(name, source, dtype):
                    element = f"*(const {c_type(dtype)} *)({self.text(source)})"
                    yield f"{self._variable(name)} = {element}{' != 0' if dtype.kind == 'b' else ''};"
                case Reserve(name, size, alternates):
                    block = bundle.add_blocks(2 if alternates else 1, size)
                    if alternates:
                        yield f"tw_alternate(tw_blocks + {block});"
                    yield f"TW_RESERVE({self._variable(name)}, {block}, {self.text(size)});"
                case Allocate(name) if name in self._late:
                    yield f"TW_ALLOCATE({self._late[name]}, {self.text(instruction.bytes)});"
                case Copy(target, source, size):
                    yield f"tw_copy({', '.join(map(self.text, (target, source, size)))});"
                case Require(slack, failure):
                    status = bundle.add_failure(failure.message) if failure else WRONG_ARGUMENT
                    yield f"if ({self.text(slack)} < 0) TW_STOP({status});"
                case Invoke(kernel, sizes, addresses):
                    call = self._calls[kernel]
                    pairs = zip(call.constants, addresses, strict=True)
                    arguments = [known if own is None else self.text(own) for known, own in pairs]
                    yield bundle.add_call(call, list(map(self.text, sizes)), arguments)
                case When(slack, inner, repeats):
                    yield f"{'while' if repeats else 'if'} ({self.text(slack)} >= 0) {{"
                    yield from (f"  {line}" for line in self.statements(inner))
                    yield "}"

    def text(self, value: Index) -> str:
        """Returns an index in C. Its products saturate, so that absurd sizes run out of memory and do not wrap."""
        terms = [self._atom(atom) if n == 1 else f"tw_times({n}, {self._atom(atom)})" for atom, n in value.terms]
        return " + ".join([*terms, str(value.offset)] if value.offset or not terms else terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self._texts[atom]
        return reduce(lambda left, right: f"{_FUNCTIONS[atom.form]}({left}, {right})", map(self.text, atom.indices))

    def _variable(self, name: str) -> str:
        if name not in self._texts:
            self._texts[name] = f"tw_{self._names[name]}_"
            self._bundle.variables.append(self._texts[name])
        return self._texts[name]
