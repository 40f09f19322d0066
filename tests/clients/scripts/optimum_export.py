"""Exports a language model, which optimum runs to settle its axes. Usage: MODEL FOLDER."""

import sys

from optimum.exporters.onnx import main_export

name, folder = sys.argv[1:]
main_export(name, folder, task="text-generation-with-past", do_validation=False)
