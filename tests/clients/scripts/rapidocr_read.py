"""Draws lines of text, and reads them back with rapidocr. Usage: LINE..."""

import sys
from pathlib import Path

import numpy as np
import rapidocr
from PIL import Image, ImageDraw, ImageFont
from report import report

lines = sys.argv[1:]
image = Image.new("RGB", (480, 400), "white")
for row, line in enumerate(lines):
    ImageDraw.Draw(image).text((30, 40 + 90 * row), line, "black", ImageFont.load_default(34))

settings = {"EngineConfig.onnxruntime.intra_op_num_threads": 2}
for stage in ("Det", "Cls", "Rec"):
    # Given a path, rapidocr downloads nothing.
    (path,) = (Path(rapidocr.__file__).parent / "models").glob(f"*_{stage.lower()}_*.onnx")
    settings[f"{stage}.model_path"] = str(path)
engine = rapidocr.RapidOCR(params=settings)


def read():
    result = engine(np.array(image))
    return {"lines": list(result.txts), "boxes": result.boxes, "scores": result.scores}


report(read=read)
