"""Translates a chain into the statements of an exported C function."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from tilewright.codegen.c.bundle import WRONG_ARGUMENT, Bundle, ModuleCall
from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.errors import Error
from tilewright.ir.index import Atom, Index
from tilewright.runtime.instructions import Allocate, Assign, Instructions, Invoke, Read, Require, Reserve, When

_FUNCTIONS = {"*": "tw_times", "//": "tw_quotient", "%": "tw_remainder", "min": "tw_least", "max": "tw_greatest"}


class ChainTranslator:
    """Adds a chain to a bundle. `formals` has the parameter for each of the chain's sizes, inputs and results."""

    def __init__(self, bundle: Bundle, calls: Sequence[ModuleCall], formals: Mapping[str, str]) -> None:
        self._bundle = bundle
        self._calls = calls
        self._texts = {name: f"(intptr_t){formal}" for name, formal in formals.items()}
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
                case Reserve(name, size):
                    yield f"TW_RESERVE({self._variable(name)}, {bundle.add_block()}, {self.text(size)});"
                case Allocate(name) if name not in self._texts:
                    raise Error("a model cannot be exported if the shape of an output depends on data")
                case Require(slack, failure):
                    status = bundle.add_failure(failure.message) if failure else WRONG_ARGUMENT
                    yield f"if ({self.text(slack)} < 0) TW_STOP({status});"
                case Invoke(kernel, sizes, addresses):
                    call = self._calls[kernel]
                    pairs = zip(call.constants, addresses, strict=True)
                    arguments = [known if own is None else self.text(own) for known, own in pairs]
                    yield bundle.add_call(call, list(map(self.text, sizes)), arguments)
                case When(slack, inner):
                    yield f"if ({self.text(slack)} >= 0) {{"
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
