"""What a model takes, and how a user's values are fitted to it."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.identity import plain
from pytest_gpt.core.problem import Problem, listing, nearest, reason
from pytest_gpt.data import nesting
from pytest_gpt.data.state import State
from pytest_gpt.store.arrays import dtype_named

_PLAIN_ARRAYS = frozenset([np.ndarray, State])
_PLAIN = _PLAIN_ARRAYS | {int, float, bool, str, type(None)}


@dataclass(frozen=True)
class Tensor:
    """The type and shape of an input or output.

    `shape` is None if even the rank is unknown; a free axis is None. Strings have dtype `object`.
    """

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    def __str__(self) -> str:
        if self.shape is None:
            return "any shape"
        return "(" + ", ".join("?" if size is None else str(size) for size in self.shape) + ")"

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        for axis, size in enumerate(self.shape):  # noqa: SIM110 - a service pays for a generator on every call
            if size is not None and size != shape[axis]:
                return False
        return True


@dataclass(frozen=True)
class Signature:
    """What a model takes and returns, by name."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    constants: dict[str, str] = field(default_factory=dict, kw_only=True)
    """A module's plain arguments, as text. They are built into its engine."""
    optional: dict[str, list[str]] = field(default_factory=dict, kw_only=True)
    """Inputs that are zeros where a call leaves them out. Each axis is a size, or another input's as `name:axis`."""
    state: tuple[str, ...] = field(default=(), kw_only=True)
    """The outputs that the user's loop only hands back to an engine."""
    attributes: dict[str, object] = field(default_factory=dict, kw_only=True, compare=False)
    """The plain values in the objects among a module's arguments. They are built in too. A pin does not hold them."""
    defaults: dict[str, Tensor] = field(default_factory=dict, kw_only=True, compare=False)
    """The inputs that the model has a default for, and that are built in with it. A pin does not hold them."""

    def taking(self, names: Container[str]) -> Signature:
        """With those of the `defaults` that are named as inputs."""
        taken = {name: tensor for name, tensor in self.defaults.items() if name in names}
        left = {name: tensor for name, tensor in self.defaults.items() if name not in names}
        return replace(self, inputs=self.inputs | taken, defaults=left)

    def flat(self, values: Mapping[str, object], where: str, every_constant: bool = True) -> dict[str, object]:
        """Put each nested array under its path, and take out the constants, which must have the model's values.

        Without `every_constant`, a call may leave a constant out.
        """
        self._require_attributes(values, where)
        found = self._leaves(values)
        for name, text in self.constants.items():
            if name not in found and not every_constant:
                continue
            given = constant_text(found.pop(name, None))
            if given != text:
                raise Problem(
                    f'{where}: "{name}" is {given}, and the model is exported with the constant {text}',
                    "An engine has one value of a plain argument. Give each value a guard or a part of its own.",
                    "If the module can take a tensor there, give it as an array.",
                )
        if not self.optional or _PLAIN_ARRAYS.issuperset(map(type, found.values())):
            return found
        for path, leaf in list(found.items()):
            # None, or a cache with nothing in it, leaves an optional input out.
            is_empty = not (nesting.is_array(leaf) or _is_numeric(leaf))
            if is_empty and self._is_optional(path):
                del found[path]
        return found

    def _leaves(self, values: Mapping[str, object]) -> dict[str, object]:
        """By path. A loop pays for this at each step, so what it usually gives is not searched like any nest."""
        found: dict[str, object] = {}
        for name, value in values.items():
            if type(value) in _PLAIN:
                found[str(name)] = value
            elif _is_handed_back(value):
                for path, array in value.items():
                    found[f"{name}_{path}"] = array
            else:
                whole = [own for own in (*self.inputs, *self.outputs) if not isinstance(values.get(own), Mapping)]
                found |= nesting.leaves(value, str(name), frozenset(whole))
        return found

    def _require_attributes(self, values: Mapping[str, object], where: str) -> None:
        """Refuse an object whose plain attributes differ from those that the model was exported with."""
        if not self.attributes:
            return
        # A cache that is still empty stands for inputs that are left out.
        given = {}
        for name, value in values.items():
            if type(value) in _PLAIN or _is_handed_back(value):  # These have no attributes.
                continue
            if nesting.holds_arrays(value) or not self._is_optional(name):
                given[name] = value
        for path, value in nesting.attributes_of(given).items():
            if repr(self.attributes.get(path, value)) != repr(value):
                raise Problem(
                    f'{where}: "{path}" is {value!r}, and the model is exported with {self.attributes[path]!r}',
                    "An engine has one value of an object's plain attribute. Give it as a tensor, or as an argument.",
                )

    def can_stand_in_for(self, call: Signature) -> bool:
        """Whether an engine with this signature can serve a call that has the signature `call`."""
        required = self.inputs.keys() - self.optional.keys()
        if not required <= call.inputs.keys() <= self.inputs.keys():
            return False
        if any(call.constants.get(name, "None") != text for name, text in self.constants.items()):
            return False
        # An optional input that the call gives as None is one of the call's constants.
        return all(name in self.constants or self._is_optional(name) for name in call.constants)

    def _is_optional(self, path: str) -> bool:
        """Whether an optional input lies at this path, or under it."""
        return any(nesting.lies_under(name, path) for name in self.optional)

    def completed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, and zeros for each optional one that they leave out."""
        completed = dict(inputs)
        for name, axes in self.optional.items():
            if name not in inputs:
                shape = [_size_of_optional(axis, inputs) for axis in axes]
                completed[name] = np.zeros(shape, self.inputs[name].dtype)
        return completed

    def bind(self, values: Mapping[str, object], where: str, keep_state: bool = False) -> dict[str, Any]:
        """The inputs among the `flat` values, in the model's types. Any other key must name an output.

        With `keep_state`, a `State` that fits is left as it is, unread.
        """
        self.check_names(values, where)
        bound: dict[str, Any] = {}
        for name, tensor in self.inputs.items():
            if name not in values:
                continue
            value = values[name]
            if keep_state and isinstance(value, State) and value.dtype == tensor.dtype and tensor.takes(value.shape):
                bound[name] = value
            else:
                bound[name] = fit(value, tensor, f'{where}: input "{name}"')
        return bound

    def check_names(self, values: Mapping[str, object], where: str) -> None:
        """Refuse a key that names no input or output, and a call that lacks a required input."""
        missing = [name for name in self.inputs if name not in values and name not in self.optional]
        sides = [("inputs", listing(list(self.inputs), 24)), ("outputs", listing(list(self.outputs), 24))]
        for name in values:
            if name in self.inputs or name in self.outputs:
                continue
            if name in self.defaults:
                raise Problem(
                    f'{where}: input "{name}" has its default built in, since the first sample leaves it out',
                    "Give it in every sample and call, or in none.",
                )
            advice = "Remove it, or name it after the output it is for."
            if missing:
                advice = nearest(str(name), missing)
            raise Problem(f'{where}: the model has no input or output "{name}"', advice, details=sides)
        if missing:
            raise Problem(f'{where}: input "{missing[0]}" is missing', "Give every input by name.", details=sides)


def _is_handed_back(value: object) -> TypeGuard[nesting.Named]:
    """Whether it is a group of an engine's outputs, such as a cache, with nothing but arrays in it."""
    return type(value) is nesting.Named and _PLAIN_ARRAYS.issuperset(map(type, value.values()))


def _size_of_optional(axis: str, inputs: Mapping[str, Any]) -> int:
    """The size that an axis in `Signature.optional` stands for. It is 0 if the input that it follows is absent too."""
    name, _, number = axis.rpartition(":")
    if not name:
        return int(number)
    shape = np.shape(inputs.get(name, ()))
    if int(number) >= len(shape):
        return 0
    return int(shape[int(number)])


def constant_text(value: object) -> str:
    """A plain argument as `Signature.constants` holds it."""
    if nesting.is_array(value):
        return "an array"
    text = plain(value)
    if text:
        return text
    if hasattr(value, "__dict__"):  # Its repr may hold an address, which differs from run to run.
        return type(value).__name__
    return repr(value)


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float | np.generic) or (isinstance(value, list | tuple) and len(value) > 0)


def as_array(value: Any, where: str) -> Array:
    """A NumPy array from an array, a PyTorch tensor on any device, a number or nested lists."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return np.asarray(tensor.float().numpy()).astype(dtype_named("bfloat16"))
        value = tensor.numpy()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        value = value.get()
    try:
        array = np.asarray(value)
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
    except (ValueError, TypeError) as error:
        raise Problem(f"{where} is not an array: {reason(error)}", "Give a NumPy array.") from None
    if array.dtype.kind == "U":
        return array.astype(object)
    has_objects = array.dtype == object and not all(isinstance(item, str) for item in array.flat)
    if has_objects or array.dtype.names:
        raise Problem(f"{where} is not an array of numbers or strings", "Give a NumPy array of one plain type.")
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def fit(value: object, tensor: Tensor, where: str) -> Array:
    """Check the shape, and convert within one kind of type where that loses nothing but a float's last digits."""
    array = as_array(value, where)
    if not tensor.takes(array.shape):
        raise _wrong_shape(array, tensor, where)
    if array.dtype == tensor.dtype:
        return np.asarray(array, order="C")
    have, want = kind_of(array.dtype), kind_of(tensor.dtype)
    mismatch = f"{where} is {_type_name(array.dtype)}; the model takes {_type_name(tensor.dtype)}"
    # Python's 1 has no dtype, and stands for 1.0 as well.
    int_for_float = (have, want) == ("integer", "float") and not hasattr(value, "dtype")
    if have != want and not int_for_float:
        raise Problem(mismatch, f"If that is what you mean, convert it with .astype({tensor.dtype.name!r}).")
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype, order="C")
        if want == "integer":
            limits = np.iinfo(tensor.dtype)
            lost = (array < limits.min) | (array > limits.max)
        elif want == "float" and (array == np.round(array)).all():
            # Whole numbers, such as ids or times, must stay exact.
            lost = converted.astype(array.dtype) != array
        else:
            # Rounding a measurement is harmless, unless it overflows.
            lost = np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise Problem(f"{mismatch}, which cannot hold its value {array[lost].flat[0]}", "Correct the value.")
    return converted


def _wrong_shape(array: Array, tensor: Tensor, where: str) -> Problem:
    headline = f"{where} has shape {array.shape}; the model takes {tensor}"
    if tensor.shape is not None and len(tensor.shape) != array.ndim:
        headline += f", of rank {len(tensor.shape)}"
    if tensor.takes((1, *array.shape)):
        return Problem(headline, "One sample is one call: add the batch axis, as in x[None].")
    return Problem(headline, "Reshape it to fit.")


def kind_of(dtype: np.dtype[Any]) -> str:
    """The family of a type: "float", "integer" or "string", or else NumPy's letter for it."""
    if "float" in dtype.name:
        return "float"
    return {"i": "integer", "u": "integer", "O": "string"}.get(dtype.kind, dtype.kind)


def _type_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind == "O" else dtype.name
