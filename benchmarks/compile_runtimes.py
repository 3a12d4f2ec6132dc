"""ONNX Runtime and OpenVINO as callables, set up for the lowest latency.

Each takes a model and its inputs, and a call without arguments runs those. Given ``data``, a list
of such inputs, it calibrates on that and takes inputs of any batch size and length.
"""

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


def onnx_file(model, inputs, data=()):
    weights = [weight.detach().sum().item() for weight in model.parameters()]
    described = model, weights, [tensor.shape for tensor in inputs], len(data), torch.__version__
    name = hashlib.sha256(repr(described).encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), "prunus-benchmark", f"{name}.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        torch.onnx.export(model, inputs, path, verbose=False, **(free_axes(inputs) if data else {}))
    return path


def free_axes(inputs):
    names = [f"input_{index}" for index in range(len(inputs))]
    axes = {0: "batch"} if inputs[0].is_floating_point() else {0: "batch", 1: "length"}
    return {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes), "dynamo": False}


def arrays(tensors):
    return [tensor.numpy() for tensor in tensors]


class OnnxRuntime:
    source = staticmethod(onnx_file)

    def __init__(self, model, inputs, profile_to="", data=()):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_profiling, options.profile_file_prefix = bool(profile_to), profile_to
        self.path, self.inputs = self.source(model, inputs, data), inputs
        self.session = onnxruntime.InferenceSession(self.path, options)
        self.names = [slot.name for slot in self.session.get_inputs()]

    def __call__(self, *inputs):
        feed = dict(zip(self.names, arrays(inputs or self.inputs), strict=True))
        return torch.from_numpy(self.session.run(None, feed)[0])


class OpenVino:
    source = staticmethod(onnx_file)

    def __init__(self, model, inputs, data=(), **settings):
        import openvino

        defaults = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
        }
        self.path, self.inputs = self.source(model, inputs, data), inputs
        compiled = openvino.Core().compile_model(self.path, "CPU", defaults | settings)
        self.request = compiled.create_infer_request()

    def __call__(self, *inputs):
        feed = arrays(inputs or self.inputs)
        return torch.from_numpy(self.request.infer(feed, share_inputs=True)[0])


def is_convolutional(model):
    weights = list(model.parameters())
    return 2 * sum(each.numel() for each in weights if each.ndim == 4) > sum(
        each.numel() for each in weights
    )


class OnnxRuntimeInt8(OnnxRuntime):
    """As its manual advises: static ranges for convolutions, and dynamic ones for transformers."""

    @staticmethod
    def source(model, inputs, data):
        import onnx
        from onnxruntime import quantization

        dense = onnx_file(model, inputs, data)
        may_saturate = not any(map(torch.cpu.get_capabilities().get, ["avx512_vnni", "avx_vnni"]))
        path = dense.with_suffix(".7bit.onnx" if may_saturate else ".8bit.onnx")
        if path.exists():
            return path
        prepared = dense
        if data:  # the exporter of free axes leaves shapes unknown, and does not simplify
            prepared = dense.with_suffix(".prepared.onnx")
            quantization.quant_pre_process(dense, prepared, auto_merge=True)
        graph = onnx.load(prepared)
        del graph.graph.value_info[:]  # the quantiser transposes weights, and leaves their shapes
        settings = {"per_channel": True, "reduce_range": may_saturate}
        if is_convolutional(model):
            names = [slot.name for slot in graph.graph.input]
            feeds = (dict(zip(names, arrays(each), strict=True)) for each in data or [inputs])
            reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(graph, path, reader, activation_type=unsigned, **settings)
        else:
            kinds = ["MatMul", "Gather"]
            quantization.quantize_dynamic(graph, path, op_types_to_quantize=kinds, **settings)
        return path


class OpenVinoInt8(OpenVino):
    """Quantised by NNCF. Without data biases are not corrected, which leaves the speed as it is."""

    @staticmethod
    def source(model, inputs, data):
        import nncf
        import openvino

        dense = onnx_file(model, inputs, data)
        path = dense.with_suffix(".int8.xml")
        if not path.exists():
            quantized = nncf.quantize(
                openvino.Core().read_model(dense),
                nncf.Dataset([arrays(each) for each in data or [inputs]]),
                subset_size=len(data) or 1,
                model_type=None if is_convolutional(model) else nncf.ModelType.TRANSFORMER,
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    disable_bias_correction=not data
                ),
            )
            openvino.save_model(quantized, path, compress_to_fp16=False)
        return path
