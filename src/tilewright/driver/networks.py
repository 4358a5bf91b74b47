"""Compiles a graph into a network: its kernels, the arena between them, and one call that runs them all."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.auto.offers import Offer, offers_of
from tilewright.auto.options import DEFAULTS, Options
from tilewright.driver.backends import Binary, backend_for
from tilewright.driver.chip_kernels import binaries_or_errors, chip_item, estimated_cycles, refusal
from tilewright.driver.constants import ConstantLoader
from tilewright.driver.jobs import CompileJob, automatic_job
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.parallel import WorkItem, run_all
from tilewright.driver.pipeline import LoadedKernel, run_pipeline
from tilewright.driver.runners import Runner
from tilewright.errors import Error, KernelRefused
from tilewright.graph.chains import chain_of, given_slack
from tilewright.graph.in_place import with_results_in_place
from tilewright.graph.plan import PlannedCall, plan_steps
from tilewright.graph.programs import BoundProgram, KernelIdentity, typical_instances
from tilewright.graph.values import Graph, Value
from tilewright.ir.arguments import Array
from tilewright.ir.node import node_count
from tilewright.ir.program import Program
from tilewright.normalize.blocks import normalize
from tilewright.records.tasks import Task
from tilewright.runtime.formulas import formula, packed
from tilewright.runtime.weights import WeightStore
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu

_MIN_SCHEDULED_INSTANCES = 1 << 11
"""Scheduling a kernel with fewer instances takes far longer than it could ever save."""
_MAX_COUNTED_CALLS = 8
"""The instances of up to so many calls of one kernel count together."""
_MIN_TUNED_SHARE = 0.005
_COMMON_STORE = WeightStore()


@dataclass(frozen=True)
class KernelCall:
    """Describes one call of a kernel in a run of a network."""

    step: PlannedCall
    kernel: LoadedKernel
    constants: dict[str, Array]
    """The constant arguments that the kernel reads in place, and not from a packed copy."""
    refusal: str | None
    """Why the kernel runs on the host, if the network is for an accelerator."""

    @property
    def label(self) -> str:
        """Returns the user's name for the node that does most of the call's work."""
        return self.step.call.label


class Network(Runner):
    """Compiles the outputs of a graph, and runs them on the arrays of its inputs.

    With `across`, layouts are chosen for the whole graph, and otherwise each kernel converts from and to plain ones.
    The `flags` are bools that are true for bad data, whereupon a run raises a `BoundsError`. The kernels of some
    operators may have `own_machines`, with other options. Networks with one `store` share equal weights, so a graph's
    constants must never change.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        machine: Machine,
        across: bool,
        progress: bool | None,
        flags: Sequence[Value] = (),
        own_machines: Mapping[str, Machine] | None = None,
        store: WeightStore = _COMMON_STORE,
    ) -> None:
        self.graph = graph
        self.inputs = inputs
        self.outputs = outputs
        wanted = dict.fromkeys((*flags, *outputs, *(x for x in graph.sizes.measured.values() if x is not None)))
        computed = [value for value in wanted if not value.is_constant and value not in inputs]
        target = machine.resolve(())
        survey = partial(_survey_layouts, machine, progress)
        estimate = partial(estimated_cycles, machine, progress) if machine.is_accelerator else None
        steps = plan_steps(graph, computed, target, survey, across, estimate)
        steps = with_results_in_place(graph, steps, computed)
        loader = ConstantLoader(graph, store)
        self.calls = _compile_steps(loader, steps, machine, own_machines or {}, progress)
        results = [value for value in computed if value in outputs and not value.overwrites]
        self.program = chain_of(name, graph, steps, inputs, results, flags)
        libraries = [call.kernel.library for call in self.calls]
        constants = [list(map(call.constants.get, call.step.call.named)) for call in self.calls]
        places = {value: n for n, value in enumerate((*results, *inputs))}
        size_names = graph.sizes.given
        super().__init__(
            size_names,
            packed([formula(given_slack(graph), {name: n for n, name in enumerate(size_names)})]),
            name,
            backend_for(target).chain(self.program, libraries, constants),
            sources=[graph.elements(v) if v.is_constant else places[v.overwrites or v] for v in outputs],
            is_written_in_place=[v in computed and v not in outputs[:n] for n, v in enumerate(outputs)],
            returns_results=list(outputs) == results,
            weight_bytes=loader.sizes,
        )

    def tuning_tasks(self) -> Iterator[tuple[Task, int]]:
        """Yields the kernels that do nearly all the work, each with the number of its calls in a run."""
        scheduled = [call for call in self.calls if not call.kernel.job.options.as_written and not call.refusal]
        jobs = {call.step.call.identity: call.kernel.job for call in scheduled}
        counts = Counter(call.step.call.identity for call in scheduled)
        work = {key: counts[key] * typical_instances(job.program) for key, job in jobs.items()}
        for key, job in jobs.items():
            if work[key] >= _MIN_TUNED_SHARE * sum(work.values()):
                yield job.normalize(), counts[key]


def _survey_layouts(machine: Machine, progress: bool | None, calls: Sequence[BoundProgram]) -> list[list[Offer[str]]]:
    """Returns the layouts that each call's kernel could use, with their estimated costs. A CPU's small one has none."""
    target = machine.resolve(())
    surveys = {}
    for program, frozen in dict.fromkeys(call.identity for call in calls):
        if not machine.is_cpu or typical_instances(program) >= _MIN_SCHEDULED_INSTANCES:
            arguments = program, target, sorted(frozen)
            surveys[program, frozen] = WorkItem(("offers", *arguments), arguments, node_count(program))
    found: dict[KernelIdentity, list[Offer[str]]] = {}
    run_all(_offers, surveys, found.__setitem__, "choosing layouts", progress)
    return [found.get(call.identity, []) for call in calls]


def _offers(kernels: Sequence[tuple[Program, Target, Sequence[str]]]) -> list[list[Offer[str]]]:
    found = []
    for program, target, frozen in kernels:
        movable = [
            buffer.name for buffer in program.arguments if not isinstance(target, Cpu) or buffer.name not in frozen
        ]
        found.append(offers_of(normalize(program), target, frozen, movable))
    return found


def _compile_steps(
    constants: ConstantLoader,
    steps: Sequence[PlannedCall],
    machine: Machine,
    own_machines: Mapping[str, Machine],
    progress: bool | None,
) -> list[KernelCall]:
    """Compiles each different kernel once, and loads it for its steps while the others are still being compiled.

    Those that an accelerator refuses are then compiled for the host.
    """
    sharing = defaultdict(list)
    for number, step in enumerate(steps):
        sharing[step.call.identity].append(number)
    jobs: dict[KernelIdentity, CompileJob] = {}
    refusals: dict[KernelIdentity, str] = {}
    calls = {}

    def work_item(kernel: KernelIdentity, machine: Machine) -> WorkItem:
        program, frozen = kernel
        own = own_machines.get(steps[sharing[kernel][0]].call.operator, machine)
        calls_counted = min(len(sharing[kernel]), _MAX_COUNTED_CALLS)
        is_tiny = machine.is_cpu and typical_instances(program) * calls_counted < _MIN_SCHEDULED_INSTANCES
        job = jobs[kernel] = automatic_job(program, own, frozen, Options(as_written=True) if is_tiny else DEFAULTS)
        if machine.is_accelerator:
            return chip_item(job)
        return WorkItem(job.key if job.is_cacheable else None, job, 0 if is_tiny else node_count(program))

    def load(kernel: KernelIdentity, result: Binary | Error) -> None:
        job = jobs[kernel]
        if isinstance(result, Error):
            refusals[kernel] = refusal(job, result)
            return
        job.plan = None  # those of all kernels would take much memory
        try:
            for number in sharing[kernel]:
                loaded = constants.load(steps[number], job, result)
                calls[number] = KernelCall(steps[number], *loaded, refusals.get(kernel))
        except KernelRefused as error:
            refusals[kernel] = refusal(job, error)

    items = {kernel: work_item(kernel, machine) for kernel in sharing}
    if machine.is_accelerator:
        run_all(binaries_or_errors, items, load, "compiling for the chip", progress)
        items = {kernel: work_item(kernel, HOST) for kernel in refusals}
    run_all(run_pipeline, items, load, "compiling kernels", progress)
    return [calls[number] for number in range(len(steps))]
