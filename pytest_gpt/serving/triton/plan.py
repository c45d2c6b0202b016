"""How Triton is to serve one engine: on which backend, and whether it may join requests into batches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.backends.triton_form import TritonForm
from pytest_gpt.core import routes
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.data.conditions import Condition
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.limits.determinism import DeterminismLimit
from pytest_gpt.models import outline
from pytest_gpt.store.pin import Pin

TYPES = {
    "bool": "TYPE_BOOL",
    "object": "TYPE_STRING",
    **{f"int{bits}": f"TYPE_INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"TYPE_UINT{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
}
"""The types that pass through Triton as they are, by NumPy's names."""


@dataclass(frozen=True)
class Plan:
    form: TritonForm
    signature: Signature
    """What the config declares."""
    engine_file: str
    max_batch_size: int
    """0 if requests are not joined."""
    why_unbatched: str
    is_in_loop: bool
    """Whether the guard has a `run`, whose calls may build on each other."""

    @property
    def is_native(self) -> bool:
        return not self.form.obstacle

    @property
    def backend(self) -> str:
        return self.form.backend if self.is_native else "python"


def make(whole: Pin, part: str, folder: Path) -> Plan:
    """`folder` is the export of this part, or of the lone engine."""
    pin = _own_pin(whole, part)
    recorded = pin.outlines.get(pin.matched.reference)
    if recorded is None:
        raise Problem(
            "the pin does not list the engine's inputs and outputs, which Triton needs", "Tune and pin again."
        )
    stated = outline.signature(recorded)
    form = _form(pin, folder, stated)
    if form.keeps_state and pin.matched.run:
        raise Problem(
            f"{part or 'the engine'} keeps state from call to call, which all of Triton's clients would share",
            "Give the model its state as inputs and outputs, or serve the loop yourself through load().",
        )
    signature = _served_signature(pin, stated, form.signature, takes_own_inputs=whole.matched.supplied)
    conditions = list(map(Condition, recorded.conditions))
    why_unbatched = _why_unbatched(pin)
    max_batch_size = 0
    if not why_unbatched:
        max_batch_size = _most_rows(pin, conditions)

    native = form.signature or stated
    obstacle = (
        form.obstacle
        or _lost_protection(pin, signature)
        or _unfit_tensor(native, signature)
        or _unfit_for_batches(native, form, max_batch_size)
        or _unheld_condition(native, conditions, max_batch_size)
    )
    if obstacle:
        form = TritonForm(obstacle=obstacle)
    else:
        signature = native
    return Plan(form, signature, next(iter(pin.exported)), max_batch_size, why_unbatched, bool(pin.matched.run))


def _own_pin(whole: Pin, part: str) -> Pin:
    """The pin as if this part were a lone engine, with only its own knobs and shapes."""
    if not part:
        return whole
    pin = whole.of_part(part)
    matched = replace(pin.matched, shapes=routes.within(part, pin.matched.shapes))
    if routes.of_part(part, routes.SUPPLIED_ROUTE) in matched.routes.split():
        return replace(pin, matched=replace(matched, supplied=True))
    return replace(pin, matched=matched, route=str(routes.Route(routes.within(part, pin.built_route or {}))))


def _form(pin: Pin, folder: Path, stated: Signature) -> TritonForm:
    files = [folder / name for name in pin.exported]
    try:
        return Runtime(registry.find(pin.matched.platform.backend)).in_triton(files, pin, stated)
    except Exception as error:  # An export may be made where its runtime is missing. Each has errors of its own.
        return TritonForm(obstacle=f"the engine cannot be inspected on this machine ({reason(error)})")


def _served_signature(pin: Pin, stated: Signature, of_engine: Signature | None, takes_own_inputs: bool) -> Signature:
    """What `load()` takes and gives, with a rank for every input."""
    inputs = dict(stated.inputs)
    outputs = dict(stated.outputs)
    if of_engine:
        if takes_own_inputs:
            inputs = _ranked(of_engine.inputs, inputs)
        outputs = _ranked(of_engine.outputs, outputs)
    for name, tensor in inputs.items():
        if tensor.shape is not None:
            continue
        if name not in pin.matched.shapes:
            raise Problem(f'Triton needs the rank of input "{name}", which is not known', "Give it in shapes=.")
        inputs[name] = Tensor(tensor.dtype, (None,) * len(pin.matched.shapes[name].min))
    return replace(stated, inputs=inputs, outputs=outputs)


def _ranked(of_engine: dict[str, Tensor], of_model: dict[str, Tensor]) -> dict[str, Tensor]:
    """The engine's tensors, with the model's shape where the runtime states none, as for a scalar."""
    tensors = dict(of_engine)
    for name, tensor in of_engine.items():
        if tensor.shape is None and name in of_model:
            tensors[name] = Tensor(tensor.dtype, of_model[name].shape)
    return tensors


# Batches


def _why_unbatched(pin: Pin) -> str:
    if pin.matched.limit(DeterminismLimit).determinism != "batch":
        return 'the guard lacks determinism="batch"'
    if not pin.joined_rows:
        return "the pin does not show that every input and output has its rows on the first axis"
    return ""


def _most_rows(pin: Pin, conditions: list[Condition]) -> int:
    """The most rows that the guard's shapes cover or its check of batches ran, as far as the engine is valid."""
    spans = pin.matched.shapes
    covered = min(span.max[0] for span in spans.values())
    for rows in range(max(covered, pin.joined_rows or 0), 1, -1):
        # A condition may tie the rows to another axis. Triton must let through all that one of these sizes allows.
        for end in ("min", "opt", "max"):
            shapes = {name: (rows, *getattr(span, end)[1:]) for name, span in spans.items()}
            if all(condition.holds(shapes) for condition in conditions):
                return rows
    return 1


# What keeps an engine from a native backend


def _lost_protection(pin: Pin, signature: Signature) -> str:
    if pin.matched.plugins:
        return "only load() checks that its plugins are those of the guard"
    if signature.optional:
        return "only load() fills in its optional inputs"
    if signature.state:
        return "it has state, which load() looks after"
    if not pin.outlines[pin.matched.reference].conditions_seal and outline.valid_shapes(pin):
        return "only load() holds it to the shapes that it was checked on"
    return ""


def _unfit_tensor(native: Signature, served: Signature) -> str:
    """`native` is what the engine itself takes and gives, and `served` what `load()` does."""
    for name, tensor in (*native.inputs.items(), *native.outputs.items()):
        if tensor.dtype.name not in TYPES:
            return f'"{name}" is {tensor.dtype.name}, and travels as float32'
        if not tensor.shape:
            return f'"{name}" is a scalar or has no stated rank'
    if native.inputs.keys() != served.inputs.keys():
        return "it has other inputs than its model, and load() takes the model's"
    for name, tensor in native.inputs.items():
        if tensor.dtype != served.inputs[name].dtype:
            return f'it takes "{name}" as {tensor.dtype.name}, to which load() converts it'
    return ""


def _unfit_for_batches(native: Signature, form: TritonForm, max_batch_size: int) -> str:
    if not max_batch_size:
        return ""
    if not form.takes_any_batch:
        return f"Triton's {form.backend} backend runs batches of only one size"
    for name, tensor in (*native.inputs.items(), *native.outputs.items()):
        if tensor.shape and tensor.shape[0] is not None:
            return f'the engine states a fixed number of rows for "{name}"'
    return ""


def _unheld_condition(signature: Signature, conditions: list[Condition], max_batch_size: int) -> str:
    """Triton holds a request to the fixed sizes, and to one number of rows up to `max_batch_size`. Nothing more."""
    for rows in range(1, max(max_batch_size, 1) + 1):
        shapes: dict[str, tuple[int, ...]] = {}
        free = set()
        for name, tensor in signature.inputs.items():
            sizes = list(tensor.shape or ())
            if max_batch_size:
                sizes[0] = rows
            free |= {(name, axis) for axis, size in enumerate(sizes) if size is None}
            shapes[name] = tuple(size or 0 for size in sizes)
        for condition in conditions:
            if free.intersection(condition.axes) or not condition.holds(shapes):
                return f"it is valid only where {condition.text}, which Triton cannot check"
    return ""
