"""ONNX Runtime and OpenVINO as callables, set up for the lowest latency."""

import hashlib
import os
import sys
import tempfile
import types
from pathlib import Path

import torch

# These report usage unless they are told otherwise before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"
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
    source = staticmethod(onnx_file)

    def __init__(self, model, inputs, profile_to=""):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_profiling, options.profile_file_prefix = bool(profile_to), profile_to
        self.session = onnxruntime.InferenceSession(self.source(model, inputs), options)
        slots = self.session.get_inputs()
        self.feed = {slot.name: x.numpy() for slot, x in zip(slots, inputs, strict=True)}

    def __call__(self):
        return torch.from_numpy(self.session.run(None, self.feed)[0])


class OpenVino:
    source = staticmethod(onnx_file)

    def __init__(self, model, inputs, **settings):
        import openvino

        settings |= {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
        }
        compiled = openvino.Core().compile_model(self.source(model, inputs), "CPU", settings)
        self.request = compiled.create_infer_request()
        self.feed = [tensor.numpy() for tensor in inputs]

    def __call__(self):
        return torch.from_numpy(self.request.infer(self.feed, share_inputs=True)[0])


def is_convolutional(model):
    weights = list(model.parameters())
    return 2 * sum(each.numel() for each in weights if each.ndim == 4) > sum(
        each.numel() for each in weights
    )


class OnnxRuntimeInt8(OnnxRuntime):
    """As its manual advises: static ranges for convolutions, and dynamic ones for transformers."""

    @staticmethod
    def source(model, inputs):
        import onnx
        from onnxruntime import quantization

        dense = onnx_file(model, inputs)
        path = dense.with_suffix(".int8.onnx")
        if path.exists():
            return path
        graph = onnx.load(dense)
        del graph.graph.value_info[:]  # the quantiser transposes weights, and leaves their shapes
        if is_convolutional(model):
            slots = zip(graph.graph.input, inputs, strict=True)
            feeds = iter([{slot.name: x.numpy() for slot, x in slots}])
            reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                graph, path, reader, per_channel=True, activation_type=unsigned
            )
        else:
            kinds = ["MatMul", "Gather"]
            quantization.quantize_dynamic(graph, path, per_channel=True, op_types_to_quantize=kinds)
        return path


class OpenVinoInt8(OpenVino):
    """Quantised by NNCF, without the correction of biases, which leaves the speed as it is."""

    @staticmethod
    def source(model, inputs):
        import nncf
        import openvino

        dense = onnx_file(model, inputs)
        path = dense.with_suffix(".int8.xml")
        if not path.exists():
            quantized = nncf.quantize(
                openvino.Core().read_model(dense),
                nncf.Dataset([[x.numpy() for x in inputs]]),
                subset_size=1,
                model_type=None if is_convolutional(model) else nncf.ModelType.TRANSFORMER,
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    disable_bias_correction=True
                ),
            )
            openvino.save_model(quantized, path, compress_to_fp16=False)
        return path
