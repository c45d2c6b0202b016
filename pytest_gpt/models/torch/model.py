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
from pytest_gpt.models.torch import identity, validity, variation, writes
from pytest_gpt.models.torch.arguments import Form, Nests, Reads, choose_form, is_numeric
from pytest_gpt.models.torch.export import EXPORTERS, Export, run_program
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
        self._module = module = source.module() if is_program else source
        self._folder = folder
        self._name = type(source).__name__
        self._forms = forms
        self._pinned = pinned
        self._nests = Nests()
        self._spent = writes.SpentNests()
        self._loops_call: Mapping[str, object] | None = None
        """The arguments as a loop gave them, from `signature_of_call` until the call is made."""
        self._activated: set[str] = set()
        """The inputs that the module is known to change by an activation alone."""
        self._own_types: set[str] = set()
        """The inputs that keep the sample's float type, since the weights' type would change the outputs."""
        self._signatures: dict[tuple[object, ...], Signature] = {}
        self._exports: dict[str, Export] = {}
        self.weight_files: list[str] = []
        if isinstance(module, torch.jit.ScriptModule):
            raise Problem(
                "model: a TorchScript module cannot be exported by torch.onnx.export(dynamo=True)",
                "Give the module as it was before torch.jit, or export it yourself and give the ONNX file.",
            )
        if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise Problem(f"model: {self._name} has lazy weights without values", "Load its weights, or call it once.")
        self._forward = Forward(module, len(source.example_inputs[0]) if is_program and source.example_inputs else 0)
        with user_code(f"model: reading the weights of {self._name}"):
            self.fingerprint = identity.of_program(source) if is_program else identity.fingerprint(module)
        with user_code(f"model: reading the state of {self._name}"), self._evaluating():
            self._memory = Memory(module)

    def signature(self, first: Mapping[str, object]) -> Signature:
        sample = {self._forward.lone_input if name == UNNAMED else name: value for name, value in first.items()}
        names = self._forward.argument_names(sample, lambda some: self._signature({n: sample[n] for n in some}).outputs)
        return self._signature({name: sample[name] for name in names})

    def signature_of_call(self, arguments: Mapping[str, object]) -> Signature:
        self._nests.require_steady(arguments)
        self._spent.refuse(arguments)
        key = tuple((path, _kind(leaf)) for path, leaf in nesting.leaves(dict(arguments)).items())
        if key not in self._signatures:
            rebuilt = {name: self._nests.rebuilt(name, value) for name, value in arguments.items()}
            self._signatures[key] = self._signature(rebuilt, stacking=False)
        self._loops_call = arguments
        return self._signatures[key]

    def eager(self, inputs: Arrays) -> dict[str, Array]:
        """A module that does what no engine can is refused here, so that no reference comes from it."""
        loops_call, self._loops_call = self._loops_call, None
        form, tensors = self._form(inputs), self._tensors(inputs)
        arguments = form.filled(tensors)
        before = {name: writes.contents(argument, name) for name, argument in arguments.items()}
        from_the_start = self._outputs_without_memory(form, inputs)
        result = self._call(arguments)
        outputs = self._outputs(result, inputs)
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
        self._follow_writes(form, inputs, tensors, result, loops_call)
        for name in list(writes.changed_nests(arguments, before, result)):
            if loops_call and name in loops_call:
                self._spent.add(loops_call[name])
        return outputs

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        if format not in self._exports:
            own, form = list(self.eager(example)), self._form(example)
            # A variant's unnamed outputs take the reference's names.
            unnamed = len(own) == len(outputs) and all(map(UNNAMED_OUTPUT.fullmatch, own))
            self._exports[format] = self._exported(
                format, form, example, spans, outputs if unnamed else own, self._folder
            )
        return self._exports[format].graph

    def conditions(
        self, format: str, example: Arrays, spans: Mapping[str, Span], checked: Collection[Shapes]
    ) -> list[str]:
        program = self._exports[format].program

        def is_right_at(shapes: Shapes) -> bool:
            inputs = {name: np.asarray(array[tuple(map(slice, shapes[name]))]) for name, array in example.items()}
            if any(array.shape != shapes[name] for name, array in inputs.items()):
                return False
            try:
                expected = self._run(self._form(inputs), inputs)
                with torch.no_grad():
                    outputs = run_program(format, program, self._tensors(inputs))
            except Exception:  # The module or its export does not take these shapes.
                return False
            return same_but_for_rounding([as_array(output, "an output") for output in outputs], expected.values())

        shapes = {name: array.shape for name, array in example.items()}
        return validity.conditions(program, shapes, spans, checked, is_right_at)

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return variation.causes(self._module, lambda: self.eager(example))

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
                    return []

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
        """Refuse a write to one of the `tensors`, unless it is an activation's or a lone call returns it."""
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
            theirs = nesting.leaves(dict(loops_call or {})).get(path)
            if isinstance(theirs, torch.Tensor):
                theirs.detach().copy_(tensor)
            elif isinstance(theirs, np.ndarray) and theirs.flags.writeable:
                theirs[...] = as_array(tensor, path)

    def _form(self, inputs: Arrays) -> Form:
        return self._forms.get(frozenset(inputs)) or Form.of(inputs)

    def _signature(self, arguments: Mapping[str, object], stacking: bool = True) -> Signature:
        outputs: dict[frozenset[str], Arrays] = {}

        def run(form: Form) -> Arrays:
            return outputs.setdefault(frozenset(form.inputs), self._run(form, self._example(form)))

        form = choose_form(arguments, run, self._traces, stacking)
        self._forms[frozenset(form.inputs)] = form
        self._keep_types_that_matter(form, outputs[frozenset(form.inputs)])
        return Signature(
            {name: Tensor(array.dtype, (None,) * array.ndim) for name, array in self._example(form).items()},
            {name: Tensor(array.dtype, None) for name, array in outputs[frozenset(form.inputs)].items()},
            constants={path: constant_text(value) for path, value in form.constants.items()},
            attributes=nesting.attributes_of(arguments),
        )

    def _keep_types_that_matter(self, form: Form, converted: Arrays) -> None:
        """A module may take a wider float than its weights', as for a time, and need all of its digits."""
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
        """No graph follows a branch. Whether one can take a number that Python reads, only an export can tell."""
        inputs = self._example(form)
        tensors = self._tensors(inputs)
        with user_code(self._name), self._evaluating(), torch.no_grad(), Reads(tensors[path]) as reads:
            self._forward(unwrapped(self._module), form.filled(tensors))
        if bool in reads.types or not reads.types:
            return not reads.types
        if self._pinned and (path in self._pinned.constants or path in self._pinned.inputs):
            return path in self._pinned.inputs
        spans = {name: Span(*[list(array.shape)] * 3) for name, array in inputs.items()}
        with TemporaryDirectory(dir=self._folder) as folder:
            self._exported(ONNX, form, inputs, spans, list(self._run(form, inputs)), Path(folder))
        return True

    def _exported(
        self, format: str, form: Form, example: Arrays, spans: Mapping[str, Span], outputs: list[str], folder: Path
    ) -> Export:
        def call(module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
            return self._forward.named(self._forward(module, form.filled(tensors)), tensors)

        with self._evaluating():
            return EXPORTERS[format](self._module, call, self._tensors(example), spans, outputs, folder)

    def _example(self, form: Form) -> dict[str, Array]:
        weight = next((p for p in self._module.parameters() if p.is_floating_point()), None)
        floats = dtype_named(str(weight.dtype).removeprefix("torch.") if weight is not None else "float32")
        inputs = {}
        for path, value in form.inputs.items():
            where = f'data: input "{path}" of the first sample'
            array = as_array(value, where)
            is_converted = kind_of(array.dtype) == "float" and path not in self._own_types
            inputs[path] = fit(array, Tensor(floats if is_converted else array.dtype, None), where)
        return inputs

    def _run(self, form: Form, inputs: Arrays) -> dict[str, Array]:
        return self._outputs(self._call(form.filled(self._tensors(inputs))), inputs)

    def _call(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        with user_code(f"model: {self._name}.forward()"), self._evaluating(), torch.no_grad():
            return self._forward(self._module, arguments)

    def _outputs(self, result: Mapping[str, Any], inputs: Arrays) -> dict[str, Array]:
        outputs = self._forward.named(result, inputs)
        self._nests.remember(result)
        return {name: as_array(tensor, f'model: output "{name}"').copy() for name, tensor in outputs.items()}

    def _tensors(self, arrays: Arrays) -> dict[str, Any]:
        device = next((weight.device for weight in self._module.parameters()), "cpu")
        return {
            name: torch.from_numpy(array.astype(np.float32)).to(device, torch.bfloat16)
            if array.dtype.name == "bfloat16"
            else torch.from_numpy(array.copy()).to(device)
            for name, array in arrays.items()
        }

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """A module that the user has put in eval mode is left as it is, with any layer that they switched back."""
        if not unwrapped(self._module).training:
            yield
            return
        modes = [(part, part.training) for part in self._module.modules()]
        with suppress(NotImplementedError):  # The result of torch.export stays in the mode that it was traced in.
            self._module.eval()
        try:
            yield
        finally:
            for part, training in modes:
                part.training = training


def _kind(leaf: Any) -> object:
    return np.ndim(leaf) if nesting.is_array(leaf) or is_numeric(leaf) else constant_text(leaf)
