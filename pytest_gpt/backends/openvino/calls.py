"""A compiled OpenVINO model as a function from named inputs to named outputs."""

from __future__ import annotations

from typing import Any


class OneRequest:
    """It makes one call at a time. The outputs are views of the request's own tensors."""

    def __init__(self, compiled: Any) -> None:
        self.request = compiled.create_infer_request()
        self._inputs = [list(port.get_names()) for port in compiled.inputs]
        self._outputs = [_name(port) for port in compiled.outputs]
        self.input_types = {_name(port): _type(port) for port in compiled.inputs if port.get_names()}
        self.output_types = {_name(port): _type(port) for port in compiled.outputs}

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._infer(self.request, inputs, share_outputs=True)

    def _infer(self, request: Any, inputs: dict[str, Any], share_outputs: bool) -> dict[str, Any]:
        feed = {}
        for index, names in enumerate(self._inputs):
            for name in names:
                if name in inputs:
                    array = inputs[name]
                    if array.dtype.hasobject:
                        array = array.astype(str)
                    elif array.ndim == 0:  # OpenVINO copies any other array that is read-only, and refuses this one.
                        array = array.copy()
                    feed[index] = array
                    break
            else:
                raise ValueError(f'the engine takes an input "{min(names)}" that the sample lacks')
        results = request.infer(feed, share_inputs=True, share_outputs=share_outputs)
        return dict(zip(self._outputs, results.values(), strict=True))


class StatefulRequest(OneRequest):
    """For a model with ReadValue and Assign. Its state lives in the request, so all calls use the same one."""

    def reset(self) -> None:
        self.request.reset_state()


class RequestPool(OneRequest):
    """It has a request for each call that is under way. The outputs are copies."""

    thread_safe = True

    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled)
        self._compiled = compiled
        self._idle = [self.request]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        try:
            return self._infer(request, inputs, share_outputs=False)
        finally:
            self._idle.append(request)


def function_of(compiled: Any) -> OneRequest:
    if compiled.create_infer_request().query_state():
        return StatefulRequest(compiled)
    # One stream runs one call at a time, however many requests there are.
    if compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") > 1:
        return RequestPool(compiled)
    return OneRequest(compiled)


def _name(port: Any) -> str:
    """A port's name in the source graph. The port also has the names of the tensors that were folded into it."""
    own = str(port.get_node().get_friendly_name()).removesuffix("/sink_port_0")
    if own in port.get_names():
        return own
    return str(port.get_any_name())


def _type(port: Any) -> tuple[Any, list[int | None] | None]:
    """A port's NumPy type and its shape, with None for what is not fixed."""
    kind, shape = port.get_element_type(), port.get_partial_shape()
    dtype = object if kind.get_type_name() == "string" else kind.to_dtype()
    if shape.rank.is_dynamic:
        return dtype, None
    return dtype, [axis.get_length() if axis.is_static else None for axis in shape]
