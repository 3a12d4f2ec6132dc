"""ONNX Runtime and OpenVINO as callables, set up for the lowest float32 latency."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import torch

# Both runtimes report usage unless they are told otherwise before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def onnx_file(model, inputs):
    described = repr(model) + repr([tuple(tensor.shape) for tensor in inputs]) + torch.__version__
    name = hashlib.sha256(described.encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), "prunus-benchmark", f"{name}.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        torch.onnx.export(model, inputs, path, verbose=False)
    return path


class OnnxRuntime:
    def __init__(self, model, inputs, profile_to=""):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_profiling, options.profile_file_prefix = bool(profile_to), profile_to
        self.session = onnxruntime.InferenceSession(onnx_file(model, inputs), options)
        slots = self.session.get_inputs()
        self.feed = {slot.name: x.numpy() for slot, x in zip(slots, inputs, strict=True)}

    def __call__(self):
        return torch.from_numpy(self.session.run(None, self.feed)[0])


class OpenVino:
    def __init__(self, model, inputs, **settings):
        import openvino

        settings |= {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
        }
        compiled = openvino.Core().compile_model(onnx_file(model, inputs), "CPU", settings)
        self.request = compiled.create_infer_request()
        self.feed = [tensor.numpy() for tensor in inputs]

    def __call__(self):
        return torch.from_numpy(self.request.infer(self.feed, share_inputs=True)[0])
