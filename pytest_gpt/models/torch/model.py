"""A module or an `ExportedProgram` as a model: eager is the reference, and the export is what gets built."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.problem import Problem, listing, user_code
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data import nesting
from pytest_gpt.data.conditions import Shapes
from pytest_gpt.data.formats import UNNAMED
from pytest_gpt.data.signature import Signature, Tensor, as_array, constant_text, fit, kind_of
from pytest_gpt.models.source import ONNX, Graph
from pytest_gpt.models.torch import identity, serving, validity, variation, writes
from pytest_gpt.models.torch.arguments import Form, Nests, Reads, choose_form, is_numeric
from pytest_gpt.models.torch.cached_export import CachedExport
from pytest_gpt.models.torch.export import EXPORTERS, Tracing, run_program
from pytest_gpt.models.torch.forward import UNNAMED_OUTPUT, Forward, unwrapped
from pytest_gpt.models.torch.memory import Memory
from pytest_gpt.models.torch.rounding import same_but_for_rounding
from pytest_gpt.store.arrays import dtype_named


class TorchModel:
    stated = None
    formats = tuple(EXPORTERS)

    def __init__(
        self, source: Any, folder: Path, forms: dict[frozenset[str], Form], pinned: Signature | None = None
    ) -> None:
        """`forms` are the calls seen so far, by their inputs' names. A model's variants share them."""
        is_program = isinstance(source, torch.export.ExportedProgram)
        module = source
        positional = 0
        if is_program:
            module = source.module()
            if source.example_inputs:
                positional = len(source.example_inputs[0])
        self._module = module
        self._folder = folder
        self._name = type(source).__name__
        self._forms = forms
        self._pinned = pinned
        self.nests = Nests()
        """The parts of a guard share one, since one part may take what another returned."""
        self._spent = writes.SpentNests()
        self._loops_call: Mapping[str, object] | None = None
        """The arguments as a loop gave them, from `signature_of_call` until the call is made."""
        self._activated: set[str] = set()
        """The inputs that the module is known to change by an activation alone."""
        self._own_types: set[str] = set()
        """The inputs that keep the sample's float type, since the weights' type would change the outputs."""
        self._signatures: dict[tuple[object, ...], Signature] = {}
        self._exports: dict[str, CachedExport] = {}
        self.weight_files: list[str] = []
        if isinstance(module, torch.jit.ScriptModule):
            raise Problem(
                "model: a TorchScript module cannot be exported by torch.onnx.export(dynamo=True)",
                "Give the module as it was before torch.jit, or export it yourself and give the ONNX file.",
            )
        if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise Problem(f"model: {self._name} has lazy weights without values", "Load its weights, or call it once.")
        self._forward = Forward(module, positional)
        with user_code(f"model: reading the weights of {self._name}"):
            if is_program:
                self.fingerprint = identity.of_program(source)
            else:
                self.fingerprint = identity.fingerprint(module)
        with user_code(f"model: reading the state of {self._name}"), self._evaluating():
            self._memory = Memory(module)

    def signature(self, first: Mapping[str, object]) -> Signature:
        sample = {}
        for name, value in first.items():
            if name == UNNAMED:
                name = self._forward.lone_input
            sample[name] = value

        def signature_with(names: list[str]) -> Signature:
            return self._signature({name: sample[name] for name in names})

        arguments = self._forward.argument_names(sample, lambda names: signature_with(names).outputs)
        return signature_with(arguments)

    def signature_of_call(self, arguments: Mapping[str, object]) -> Signature:
        self.nests.require_steady(arguments)
        self._spent.refuse(arguments)
        key = tuple((path, _kind(leaf)) for path, leaf in nesting.leaves(dict(arguments)).items())
        if key not in self._signatures:
            rebuilt = {name: self.nests.rebuilt(name, value) for name, value in arguments.items()}
            self._signatures[key] = self._signature(rebuilt, stacking=False)
        self._loops_call = arguments
        return self._signatures[key]

    def eager(self, inputs: Arrays) -> dict[str, Array]:
        """Run the module for references. One that does what no engine can, such as keep state, is refused here."""
        loops_call = self._loops_call
        self._loops_call = None
        form = self._form(inputs)
        tensors = self._tensors(inputs)
        arguments = form.filled(tensors)
        before = {name: writes.contents(argument, name) for name, argument in arguments.items()}
        from_the_start = self._outputs_without_memory(form, inputs)
        result = self._call(arguments)
        outputs = self._outputs(result, inputs)
        self._refuse_memory(outputs, from_the_start)
        self._follow_writes(form, inputs, tensors, result, loops_call)
        changed = list(writes.changed_nests(arguments, before, result))
        for name in changed:
            if loops_call and name in loops_call:
                self._spent.add(loops_call[name])
        return outputs

    def _refuse_memory(self, outputs: Arrays, from_the_start: list[Array] | None) -> None:
        """Refuse a module whose parameters move, or whose `outputs` differ from those of its first state."""
        remembered = self._memory.moving_parameters()
        # A cache of tables may round otherwise. Any more than that is a memory.
        if from_the_start is not None and not same_but_for_rounding(from_the_start, outputs.values(), digits=2 / 3):
            remembered += self._memory.changed()
        if remembered:
            raise Problem(
                f"model: {self._name} writes to {listing(remembered, 3)}, which changes what later calls give",
                "Make the model repeat: an engine keeps nothing between calls. Take that state as an input, "
                "and return the new one.",
                verdict=Verdict.NONDETERMINISTIC,
            )

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        if format not in self._exports:
            names = list(self.eager(example))
            if len(names) == len(outputs) and all(map(UNNAMED_OUTPUT.fullmatch, names)):
                names = outputs  # A variant's unnamed outputs take the reference's names.
            self._exports[format] = self._exported(format, example, spans, names)
        return self._exports[format].graph

    def _exported(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> CachedExport:
        """An axis is free where its span is wider than one size. So is ONNX's batch, unless the module fixes it."""

        def with_free(axes: Mapping[str, list[int]]) -> CachedExport:
            with self._evaluating():
                tracing = self._tracing(self._form(example), example, axes, outputs)
                return CachedExport(format, tracing, self.fingerprint.sha256, self._folder)

        varying = {}
        for name, span in spans.items():
            varying[name] = [axis for axis, size in enumerate(span.min) if size != span.max[axis]]
        batch = []
        if format == ONNX and not any(0 in axes for axes in varying.values()):
            batch = self._inputs_with_a_batch(example)
        if batch:
            with suppress(Problem):
                return with_free({name: [0, *axes] if name in batch else axes for name, axes in varying.items()})
        return with_free(varying)

    def frees_batch(self, format: str, example: Arrays) -> bool:
        return format == ONNX and bool(self._inputs_with_a_batch(example))

    def _inputs_with_a_batch(self, example: Arrays) -> list[str]:
        """Those whose first axis is the batch. None has one unless twice the rows give each output's rows twice."""
        leader = max(example.values(), key=np.ndim)
        batch = [name for name, array in example.items() if array.ndim and len(array) == len(leader)]
        doubled = {**example, **{name: np.concatenate([example[name]] * 2) for name in batch}}
        try:
            once, twice = (self._run(self._form(example), inputs).values() for inputs in (example, doubled))
        except Problem:
            return []
        if any(array.shape[:1] != leader.shape[:1] for array in once):
            return []
        expected = [np.concatenate([array] * 2) for array in once]
        return batch if same_but_for_rounding(twice, expected) else []

    def conditions(
        self, format: str, example: Arrays, spans: Mapping[str, Span], checked: Collection[Shapes]
    ) -> list[str]:
        export = self._exports[format]

        def is_right_at(shapes: Shapes) -> bool:
            inputs = {name: _cut_down(array, shapes[name]) for name, array in example.items()}
            if any(array.shape != shapes[name] for name, array in inputs.items()):  # The example is too small.
                return False
            try:
                expected = self._run(self._form(inputs), inputs)
                with torch.no_grad():
                    outputs = run_program(format, export.program, self._tensors(inputs))
            except Exception:  # The module or its export does not take these shapes.
                return False
            return same_but_for_rounding([as_array(output, "an output") for output in outputs], expected.values())

        shapes = {name: array.shape for name, array in example.items()}
        question = [{name: str(span) for name, span in spans.items()}, sorted(map(str, checked))]
        return export.conditions(
            question, lambda: validity.conditions(export.program, shapes, spans, checked, is_right_at)
        )

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return variation.causes(self._module, lambda: self.eager(example))

    @contextmanager
    def served(self, on_gpu: bool, threads: int | None) -> Iterator[serving.ServedModule]:
        with self._evaluating(), serving.place(on_gpu, threads) as (device, name):
            with user_code(f"copying {self._name} to {device}"):
                module = serving.moved_to(self._module, device)
            yield serving.ServedModule(name, module, self._forward, self._form, device)

    def _outputs_without_memory(self, form: Form, inputs: Arrays) -> list[Array] | None:
        """What the module would give if it had never been called. None if its calls have left nothing in it."""
        with self._evaluating():
            if not self._memory.changed():
                return None
            # The real call then draws the same random numbers.
            with self._memory.as_at_first(), torch.random.fork_rng(devices=self._gpus()):
                try:
                    return list(self._run(form, inputs).values())
                except Problem:
                    return []  # It runs only with its memory, so no outputs can be equal to these.

    def _gpus(self) -> set[int]:
        return {weight.device.index for weight in self._module.parameters() if weight.is_cuda}

    def _follow_writes(
        self,
        form: Form,
        inputs: Arrays,
        tensors: Mapping[str, Any],
        result: Mapping[str, Any],
        loops_call: Mapping[str, object] | None,
    ) -> None:
        """Refuse a call that wrote to one of its input `tensors`.

        Two kinds are allowed: an activation in place, and, outside a loop, a write to a tensor that is returned.
        """
        returned = list(nesting.leaves(dict(result)).values())
        for path, given in self._tensors(inputs).items():
            tensor = tensors[path]
            # Python's `n += 1` leaves the caller's number as it is.
            is_number = path in form.arguments and np.isscalar(form.inputs[path])
            if is_number or writes.is_unchanged(tensor, given):
                continue
            if loops_call is None and any(tensor is output for output in returned):
                continue
            if path not in self._activated:
                fresh = self._tensors(inputs)
                if not writes.only_activates(fresh[path], partial(self._call, form.filled(fresh))):
                    raise writes.in_place(path)
                self._activated.add(path)
            # The loop sees what it would see in PyTorch. If it depends on that, no engine will match.
            loops_array = nesting.leaves(dict(loops_call or {})).get(path)
            if isinstance(loops_array, torch.Tensor):
                loops_array.detach().copy_(tensor)
            elif isinstance(loops_array, np.ndarray) and loops_array.flags.writeable:
                loops_array[...] = as_array(tensor, path)

    def _form(self, inputs: Arrays) -> Form:
        return self._forms.get(frozenset(inputs)) or Form.of(inputs)

    def _signature(self, arguments: Mapping[str, object], stacking: bool = True) -> Signature:
        """Find out how to call the module with these arguments, and keep that form for later calls."""
        first_outputs: dict[frozenset[str], Arrays] = {}

        def run(form: Form) -> Arrays:
            outputs = self._run(form, self._example(form))
            return first_outputs.setdefault(frozenset(form.inputs), outputs)

        form = choose_form(arguments, run, self._traces, stacking)
        input_names = frozenset(form.inputs)
        self._forms[input_names] = form
        self._keep_types_that_matter(form, first_outputs[input_names])
        return Signature(
            {name: Tensor(array.dtype, (None,) * array.ndim) for name, array in self._example(form).items()},
            {name: Tensor(array.dtype, None) for name, array in first_outputs[input_names].items()},
            constants={path: constant_text(value) for path, value in form.constants.items()},
            attributes=nesting.attributes_of(arguments),
        )

    def _keep_types_that_matter(self, form: Form, converted: Arrays) -> None:
        """Note the inputs whose float type is wider than the weights' and must stay so, as a time may.

        `converted` are the outputs when all floats have the weights' type.
        """
        example = self._example(form)
        for path, value in form.inputs.items():
            given = as_array(value, path)
            if not nesting.is_array(value) or given.itemsize <= example[path].itemsize:
                continue
            with suppress(Problem):  # Most modules take only their weights' type.
                outputs = self._run(form, {**example, path: given})
                if not same_but_for_rounding(outputs.values(), converted.values()):
                    self._own_types.add(path)

    def _traces(self, form: Form, path: str) -> bool:
        """Whether an export can take the value at `path` as an input, and need not build it in as a constant."""
        inputs = self._example(form)
        tensors = self._tensors(inputs)
        with user_code(self._name), self._evaluating(), torch.no_grad(), Reads(tensors[path]) as reads:
            self._forward(unwrapped(self._module), form.filled(tensors))
        if not reads.types:
            return True
        if bool in reads.types:  # Python branches on it, and no graph follows a branch.
            return False
        # Python reads it as a number. Only an export can tell whether that is traced, unless the pin remembers it.
        if self._pinned and (path in self._pinned.constants or path in self._pinned.inputs):
            return path in self._pinned.inputs
        tracing = self._tracing(form, inputs, {}, list(self._run(form, inputs)))
        with TemporaryDirectory(dir=self._folder) as folder, self._evaluating():
            EXPORTERS[ONNX](tracing, Path(folder))  # If it is not, this raises a Problem.
        return True

    def _tracing(self, form: Form, example: Arrays, free_axes: Mapping[str, list[int]], outputs: list[str]) -> Tracing:
        def call(module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
            return self._forward.named(self._forward(module, form.filled(tensors)), tensors)

        return Tracing(self._module, call, self._tensors(example), free_axes, outputs)

    def _example(self, form: Form) -> dict[str, Array]:
        """The form's own inputs, as arrays. Floats get the weights' type, unless they need a wider one."""
        floats = self._float_type()
        inputs = {}
        for path, value in form.inputs.items():
            where = f'data: input "{path}" of the first sample'
            array = as_array(value, where)
            dtype = array.dtype
            if kind_of(dtype) == "float" and path not in self._own_types:
                dtype = floats
            inputs[path] = fit(array, Tensor(dtype, None), where)
        return inputs

    def _float_type(self) -> np.dtype[Any]:
        for weight in self._module.parameters():
            if weight.is_floating_point():
                return dtype_named(str(weight.dtype).removeprefix("torch."))
        return dtype_named("float32")

    def _run(self, form: Form, inputs: Arrays) -> dict[str, Array]:
        return self._outputs(self._call(form.filled(self._tensors(inputs))), inputs)

    def _call(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        with user_code(f"model: {self._name}.forward()"), self._evaluating(), torch.no_grad():
            return self._forward(self._module, arguments)

    def _outputs(self, result: Mapping[str, Any], inputs: Arrays) -> dict[str, Array]:
        outputs = self._forward.named(result, inputs)
        self.nests.remember(result)
        return {name: as_array(tensor, f'model: output "{name}"').copy() for name, tensor in outputs.items()}

    def _tensors(self, arrays: Arrays) -> dict[str, Any]:
        """Copies of the arrays, as tensors on the module's device."""
        device = next((weight.device for weight in self._module.parameters()), "cpu")
        return {name: serving.tensor_of(array).to(device) for name, array in arrays.items()}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Put the module in eval mode for a while. One that already is keeps any layer that was switched back."""
        if not unwrapped(self._module).training:
            yield
            return
        modes = [(submodule, submodule.training) for submodule in self._module.modules()]
        with suppress(NotImplementedError):  # The result of torch.export stays in the mode that it was traced in.
            self._module.eval()
        try:
            yield
        finally:
            for submodule, training in modes:
                submodule.training = training


def _kind(leaf: Any) -> object:
    """What of an argument decides a call's signature: the rank of an array or a number, or a constant's value."""
    if nesting.is_array(leaf) or is_numeric(leaf):
        return np.ndim(leaf)
    return constant_text(leaf)


def _cut_down(array: Array, shape: tuple[int, ...]) -> Array:
    """The array's first entries on each axis, up to this shape."""
    return np.asarray(array[tuple(slice(size) for size in shape)])
