"""`TypeHelper`, with which clients turn a `NodeArg.type` into the dtype of a buffer to bind."""

from __future__ import annotations

import importlib
from typing import Any

from ortcore._api.session.inference_session import InferenceSession
from ortcore.errors import InvalidArgument
from ortcore_providers import ElementType, TensorType

_BY_TEXT = {str(TensorType(element_type)): element_type for element_type in ElementType}


class TypeHelper:
    """Converts among ONNX's type strings and numbers, NumPy's types and PyTorch's dtypes."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return str(ort_session._ortcore.signature.input_type(name))

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return str(ort_session._ortcore.signature.output_type(name))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return int(_element_type(ort_type))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _numpy_type(_element_type(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_element_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(ElementType.of(numpy_type))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        for element_type in ElementType:
            if str(torch_type) == f"torch.{element_type.dtype.name}":
                return _numpy_type(element_type)
        raise InvalidArgument(f"{torch_type} has no NumPy counterpart.")

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: int(each) for name, each in _element_types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: _numpy_type(each) for name, each in _element_types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: _torch_type(each) for name, each in _element_types(ort_session).items()}


def _element_type(text: str) -> ElementType:
    if text not in _BY_TEXT:
        raise InvalidArgument(f"{text!r} is not a tensor's type, such as 'tensor(float)'.")
    return _BY_TEXT[text]


def _element_types(session: InferenceSession) -> dict[str, ElementType]:
    declared = [*session.get_inputs(), *session.get_outputs()]
    return {each.name: _element_type(each.type) for each in declared}


def _numpy_type(element_type: ElementType) -> Any:
    return bool if element_type is ElementType.BOOL else element_type.dtype.type


def _torch_type(element_type: ElementType) -> Any:
    torch = importlib.import_module("torch")
    found = getattr(torch, element_type.dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise InvalidArgument(f"PyTorch has no dtype for {element_type}.")
    return found
