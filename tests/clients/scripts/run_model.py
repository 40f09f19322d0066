"""Runs a model on saved inputs. Usage: MODEL INPUTS.npz."""

import sys

import numpy as np
import onnxruntime
from report import report

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
feed = dict(np.load(sys.argv[2]))
report(run=lambda: session.run(None, feed))
