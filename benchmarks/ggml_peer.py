"""Runs one matmul in llama.cpp's own CPU backend, with the weights repacked as a model's would be.

Needs a natively built llama-cpp-python, of which it loads only the ggml libraries.
"""

import ctypes
from contextlib import contextmanager
from ctypes import c_void_p
from pathlib import Path

import gguf
import numpy as np

_GGML_TYPE_F32 = 0
_CONTEXT_BYTES = 1 << 22  # a context holds only descriptions of tensors, and graphs
_IGNORE_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, c_void_p, c_void_p)(lambda *_: None)


class _InitParams(ctypes.Structure):
    """This mirrors `struct ggml_init_params`."""

    _fields_ = [
        ("mem_size", ctypes.c_size_t),
        ("mem_buffer", c_void_p),
        ("no_alloc", ctypes.c_bool),
    ]


class Ggml:
    def __init__(self, folder, num_threads):
        self._libraries = [
            ctypes.CDLL(Path(folder, name), ctypes.RTLD_GLOBAL)
            for name in ("libggml-base.so", "libggml-cpu.so")
        ]
        self._call("ggml_log_set", _IGNORE_LOG, None)
        self._backend = self._call("ggml_backend_cpu_init")
        self._call("ggml_backend_cpu_set_n_threads", self._backend, num_threads)
        self._device = self._call("ggml_backend_get_device", self._backend)
        plain_buffer_type = self._call("ggml_backend_cpu_buffer_type")
        self._buffer_types = [*self._repacking_buffer_types(), plain_buffer_type]

    def _call(self, name, *arguments):
        """Calls a C function. Integers are passed as int64, and the result is read as a pointer."""
        library = next(library for library in self._libraries if hasattr(library, name))
        function = getattr(library, name)
        function.restype = c_void_p
        converted = [ctypes.c_int64(arg) if isinstance(arg, int) else arg for arg in arguments]
        return c_void_p(function(*converted))

    def _repacking_buffer_types(self):
        address = self._call(
            "ggml_backend_reg_get_proc_address",
            self._call("ggml_backend_cpu_reg"),
            b"ggml_backend_dev_get_extra_bufts",
        )
        get_buffer_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)
        for buffer_type in get_buffer_types(self._device):
            if buffer_type is None:  # the array ends with a null pointer
                return
            yield c_void_p(buffer_type)

    def _new_context(self):
        return self._call("ggml_init", _InitParams(mem_size=_CONTEXT_BYTES, no_alloc=True))

    def _supports(self, operation):
        result = self._call("ggml_backend_dev_supports_op", self._device, operation)
        return bool((result.value or 0) & 0xFF)  # a C bool sets only the register's low byte

    def _upload(self, tensor, array):
        self._call("ggml_backend_tensor_set", tensor, c_void_p(array.ctypes.data), 0, array.nbytes)

    @contextmanager
    def matmul(self, type_name, gguf_rows, num_columns, token_counts):
        """Yields a function that multiplies the matrix by one of the given numbers of tokens."""
        call = self._call
        weight_type = int(gguf.GGMLQuantizationType[type_name])
        # Like llama.cpp, this takes the first buffer type that supports the operation.
        for buffer_type in self._buffer_types:
            weight_context = self._new_context()
            weights = call(
                "ggml_new_tensor_2d", weight_context, weight_type, num_columns, len(gguf_rows)
            )
            weight_buffer = call(
                "ggml_backend_alloc_ctx_tensors_from_buft", weight_context, buffer_type
            )
            context = self._new_context()
            inputs = [
                call("ggml_new_tensor_2d", context, _GGML_TYPE_F32, num_columns, num_tokens)
                for num_tokens in token_counts
            ]
            outputs = [call("ggml_mul_mat", context, weights, tensor) for tensor in inputs]
            if self._supports(outputs[0]):
                break
            call("ggml_backend_buffer_free", weight_buffer)

        activation_buffer = call("ggml_backend_alloc_ctx_tensors", context, self._backend)
        self._upload(weights, gguf_rows)
        graphs = {}
        for num_tokens, tensor, output in zip(token_counts, inputs, outputs, strict=True):
            values = np.random.default_rng(0).standard_normal((num_tokens, num_columns), np.float32)
            self._upload(tensor, values)
            graphs[num_tokens] = call("ggml_new_graph", context)
            call("ggml_build_forward_expand", graphs[num_tokens], output)

        def multiply(num_tokens):
            return call("ggml_backend_graph_compute", self._backend, graphs[num_tokens])

        try:
            yield multiply
        finally:
            call("ggml_backend_buffer_free", weight_buffer)
            call("ggml_backend_buffer_free", activation_buffer)
