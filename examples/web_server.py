"""Serve the model that the environment variable MODEL names over HTTP."""

import os
from typing import Any

from fastapi import FastAPI, HTTPException

import ortcore

options = ortcore.SessionOptions()
options.intra_op_num_threads = 1  # The workers already keep every core busy.
session = ortcore.InferenceSession(os.environ["MODEL"], options)
names = [output.name for output in session.get_outputs()]
app = FastAPI()


@app.post("/predict")
def predict(inputs: dict[str, Any]):  # Not `async`, so FastAPI calls it on a thread.
    try:
        outputs = session.run(names, inputs)
    except ortcore.errors.InvalidArgument as error:
        raise HTTPException(422, str(error)) from error
    return {name: output.tolist() for name, output in zip(names, outputs, strict=True)}
