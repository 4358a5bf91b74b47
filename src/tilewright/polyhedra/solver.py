"""Computes exact dataflow and affine schedules with isl. `remote.py` calls it in a worker process."""

from typing import Any

import islpy as isl


class SolverError(Exception):
    """Reports that isl has failed in a way that would recur."""


def _dependences(sinks: isl.UnionMap, must: isl.UnionMap, may: isl.UnionMap, order: isl.UnionMap) -> isl.UnionFlow:
    problem = isl.UnionAccessInfo.from_sink(sinks).set_must_source(must).set_may_source(may)
    return problem.set_schedule_map(order).compute_flow()


def dataflow(request: dict[str, Any], context: isl.Context, liveness: bool = True) -> dict[str, isl.UnionMap]:
    """Returns the flow, anti and output dependences, and with `liveness` what is live in and out."""
    reads, writes, certain, order = (
        isl.UnionMap(request[key], context) for key in ("reads", "writes", "kills", "order")
    )
    flow = _dependences(reads, certain, writes, order)
    overwrites = _dependences(writes, certain, writes, order)
    problem = isl.UnionAccessInfo.from_sink(writes).set_kill(certain).set_may_source(reads)
    anti = problem.set_schedule_map(order).compute_flow().get_may_dependence()
    found = {"flow": flow.get_may_dependence(), "anti": anti, "output": overwrites.get_may_dependence()}
    if liveness:
        killed = _dependences(certain, certain, writes, order).get_full_may_dependence().range_factor_range()
        found |= {"live_in": flow.get_may_no_source(), "live_out": writes.subtract(killed)}
    return found


def _relaxed(exact: isl.UnionMap, request: dict[str, Any], context: isl.Context) -> isl.UnionMap:
    """Lets the steps of a reduction run in any order, as long as all keep their place among other accesses."""
    steps, order = isl.UnionMap(request["accumulations"], context), isl.UnionMap(request["order"], context)
    if steps.is_empty():
        return exact
    others = isl.UnionMap(request["others"], context)
    meeting = steps.apply_range(others.reverse())
    around = meeting.union(meeting.reverse()).intersect(order.lex_lt_union_map(order))
    own = isl.UnionMap(request["reductions"], context)
    return exact.subtract(own).union(around)


def _is_uniform(dependences: isl.UnionMap) -> bool:
    """Says whether all distances are constants, as in a stencil. Bounds then only slow the scheduler down."""
    relations = dependences.get_map_list()
    for relation in map(relations.get_at, range(len(relations))):
        if relation.dim(isl.dim_type.in_) != relation.dim(isl.dim_type.out):
            return False
        unnamed = relation.reset_tuple_id(isl.dim_type.in_).reset_tuple_id(isl.dim_type.out).project_out_all_params()
        if not all(piece.deltas().to_set().is_singleton() for piece in unnamed.get_basic_maps()):
            return False
    return True


def _is_one_band(tree: isl.Schedule) -> bool:
    """Says whether a schedule starts with a band that is as deep as the deepest statement."""
    statements = tree.get_domain().get_set_list()
    depth = max(statements.get_at(number).dim(isl.dim_type.set) for number in range(len(statements)))
    first = tree.get_root().child(0)
    kind: object = first.get_type()  # The stubs call it an integer.
    return kind == isl.schedule_node_type.band and first.band_n_member() >= depth


def schedule(request: dict[str, Any], context: isl.Context) -> dict[str, list[list[int]]]:
    """Returns the rows of each statement's time: coefficients of its variables and the parameters, and a constant."""
    domain = isl.UnionSet(request["domain"], context)
    assumed = isl.Set(request["context"], context)
    found = dataflow(request, context, liveness=False)
    exact = found["flow"].union(found["anti"]).union(found["output"]).intersect_params(assumed)
    is_uniform = _is_uniform(exact)
    exact = exact.coalesce()
    validity = _relaxed(exact, request, context).intersect_params(assumed).coalesce()
    for option, value in request["options"].items():
        getattr(context, f"set_schedule_{option}")(value)

    def solved(simplify: bool) -> isl.Schedule:
        near, valid = (each.gist_domain(domain).gist_range(domain) if simplify else each for each in (exact, validity))
        problem = isl.ScheduleConstraints.on_domain(domain).set_context(assumed)
        return problem.set_validity(valid).set_proximity(near).set_coincidence(near).compute_schedule()

    tree = solved(request["simplify"] or is_uniform)
    if is_uniform and not request["simplify"] and not _is_one_band(tree):
        tree = solved(False)  # The bounds may be what allows a deeper band.
    times = tree.get_map()
    relations = times.get_map_list()
    rows = {}
    for relation in map(relations.get_at, range(len(relations))):
        function = isl.PwMultiAff.from_map(relation).as_multi_aff()
        members = map(function.get_at, range(relation.dim(isl.dim_type.out)))
        rows[str(relation.get_tuple_name(isl.dim_type.in_))] = [
            _row(member, request["parameters"]) for member in members
        ]
    return rows


def _row(member: isl.Aff, parameters: list[str]) -> list[int]:
    if member.dim(isl.dim_type.div) or not member.get_denominator_val().is_one():
        raise isl.Error("the schedule is not affine")
    own = [member.get_coefficient_val(isl.dim_type.in_, n) for n in range(member.dim(isl.dim_type.in_))]
    places = {member.get_dim_name(isl.dim_type.param, n): n for n in range(member.dim(isl.dim_type.param))}
    given = [
        member.get_coefficient_val(isl.dim_type.param, places[p]).to_python() if p in places else 0 for p in parameters
    ]
    return [*(value.to_python() for value in own), *given, member.get_constant_val().to_python()]


def _is_spent(context: isl.Context) -> bool:
    """Says whether the operations have run out. The first failure may have named another cause."""
    try:
        isl.Val.zero(context)
    except isl.Error:
        return True
    return False


def solve(request: dict[str, Any], operations: int) -> Any:
    """Answers a request for a schedule or for the dataflow, within a number of isl's operations."""
    context = isl.Context()
    context.set_max_operations(operations)
    try:
        if request["task"] == "schedule":
            return schedule(request, context)
        return {key: str(value.coalesce()) for key, value in dataflow(request, context).items()}
    except isl.Error as error:
        if _is_spent(context):
            raise SolverError(f"isl did not finish within {operations:,} operations") from None
        raise SolverError(f"isl failed: {error}") from None
