"""Models from ONNX's text format."""

import onnx.parser

import pullback as pb


def parsed(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} model {text}")


def loaded(text, opset=21):
    return pb.onnx.load(parsed(text, opset))
