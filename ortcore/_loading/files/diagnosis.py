"""Recognises the files that people give in place of a model, and says what to do."""

from __future__ import annotations

import re

from ortcore._loading.files.sources import Source
from ortcore.errors import InvalidProtobuf

_EXPORT = "Export the model to ONNX, for example with torch.onnx.export."
_PLACEHOLDERS = {
    rb"version https://(git-lfs|hawser)": (
        "a Git LFS pointer, not the file that it stands for. Fetch that with `git lfs pull`."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "an HTML or XML page, probably an error page saved by a failed download. "
        "Download the raw file again (on Hugging Face, from /resolve/ and not /blob/)."
    ),
}
_OTHER_FORMATS = {
    rb"....ORTM": (
        "in onnxruntime's .ort format, which is not supported. "
        "Load the .onnx file that it was converted from."
    ),
    rb"PK\x03\x04.*(data\.pkl|/version|\.format_version)|\x80[\x02-\x05]": (
        f"a PyTorch checkpoint (a pickle, or a zip of one), not an ONNX model. {_EXPORT}"
    ),
    rb"PK(\x03\x04|\x05\x06)": (
        "a zip archive, not an ONNX model. Unzip it and load the .onnx file inside; "
        "if it is a PyTorch checkpoint, export the model with torch.onnx.export."
    ),
    rb"....\x00{4}\{": f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    rb"GGUF": "a GGUF file, not an ONNX model. Look for an ONNX export of the model.",
    rb"....TFL3": "a TensorFlow Lite model, not an ONNX model. Convert it with tf2onnx.",
    rb"\x89HDF": "an HDF5 (Keras) file, not an ONNX model. Convert it with tf2onnx.",
    rb"\x1f\x8b|.{257}ustar": "a gzip or tar archive. Extract it and load the .onnx file inside.",
    rb"\s*\{\s*\"": (
        "JSON text, not a binary ONNX model. If it is a server's error message, download the "
        "model again; if it is a model, convert it with onnx.load and onnx.save."
    ),
}


def placeholder(source: Source) -> str | None:
    """If a download left something else in place of `source`, describe that and the remedy."""
    return _recognise(source, _PLACEHOLDERS)


def not_a_model(source: Source, fault: str) -> InvalidProtobuf:
    """Return the error for a source that could not be parsed because of `fault`."""
    if source.size == 0:
        return InvalidProtobuf(f"{source.label} is empty (0 bytes). Download or export it again.")
    if found := placeholder(source) or _recognise(source, _OTHER_FORMATS):
        return InvalidProtobuf(f"{source.label} is {found}")
    return InvalidProtobuf(
        f"{source.label} is truncated, corrupt or not an ONNX model: {fault}. "
        "Download or export it again."
    )


def _recognise(source: Source, signatures: dict[bytes, str]) -> str | None:
    head = source.read(0, min(source.size, 512))
    return next((text for key, text in signatures.items() if re.match(key, head, re.DOTALL)), None)
