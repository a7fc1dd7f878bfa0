"""Runs one matrix product in llama.cpp's own CPU backend, repacked as a model's weights would be.

Needs a natively built llama-cpp-python, of which it loads only the ggml libraries.
"""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np

_P, _N = ctypes.c_void_p, ctypes.c_int64


class _Parameters(ctypes.Structure):
    _fields_ = [("size", ctypes.c_size_t), ("buffer", _P), ("no_alloc", ctypes.c_bool)]


class Ggml:
    def __init__(self, folder, threads):
        self._libraries = [
            ctypes.CDLL(Path(folder, f"libggml-{n}.so"), ctypes.RTLD_GLOBAL)
            for n in ("base", "cpu")
        ]
        self("ggml_log_set", self._silence, None)
        self._backend = self("ggml_backend_cpu_init")
        self("ggml_backend_cpu_set_n_threads", self._backend, threads)
        device = self("ggml_backend_get_device", self._backend)
        extras = self(
            "ggml_backend_reg_get_proc_address",
            self("ggml_backend_cpu_reg"),
            b"ggml_backend_dev_get_extra_bufts",
        )
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(extras.value)(device)
        self._device, self._kinds = (
            device,
            [*map(_P, iter(iter(listed).__next__, None)), self("ggml_backend_cpu_buffer_type")],
        )

    _silence = ctypes.CFUNCTYPE(None, ctypes.c_int, _P, _P)(lambda *_: None)

    def __call__(self, name, *arguments):
        function = next(getattr(each, name) for each in self._libraries if hasattr(each, name))
        function.restype = _P
        return _P(function(*(_N(a) if isinstance(a, int) else a for a in arguments)))

    @contextmanager
    def product(self, type_name, raw, columns, tokens):
        """Yields a function that multiplies so many tokens by the GGUF rows `raw`."""
        for kind in self._kinds:  # the first that can run it, as llama.cpp picks
            contexts = [self("ggml_init", _Parameters(1 << 22, None, True)) for _ in range(2)]
            weights = self(
                "ggml_new_tensor_2d",
                contexts[0],
                int(gguf.GGMLQuantizationType[type_name]),
                columns,
                len(raw),
            )
            buffers = [self("ggml_backend_alloc_ctx_tensors_from_buft", contexts[0], kind)]
            inputs = [self("ggml_new_tensor_2d", contexts[1], 0, columns, n) for n in tokens]
            products = [self("ggml_mul_mat", contexts[1], weights, x) for x in inputs]
            if (self("ggml_backend_dev_supports_op", self._device, products[0]).value or 0) & 255:
                break
            self("ggml_backend_buffer_free", buffers[0])
        buffers.append(self("ggml_backend_alloc_ctx_tensors", contexts[1], self._backend))
        self("ggml_backend_tensor_set", weights, _P(raw.ctypes.data), 0, raw.nbytes)
        graphs = {}
        for n, x, result in zip(tokens, inputs, products, strict=True):
            values = np.random.default_rng(0).standard_normal((n, columns), np.float32)
            self("ggml_backend_tensor_set", x, _P(values.ctypes.data), 0, values.nbytes)
            graphs[n] = self("ggml_new_graph", contexts[1])
            self("ggml_build_forward_expand", graphs[n], result)
        try:
            yield lambda n: self("ggml_backend_graph_compute", self._backend, graphs[n])
        finally:
            for buffer in buffers:
                self("ggml_backend_buffer_free", buffer)
