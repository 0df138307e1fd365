"""Computing on the processor with ggml's own operations, which the bindings leave out."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from kvfs.engine.native.ggml import function
from kvfs.engine.settings import CACHE_TYPES

F32, F16, I32 = CACHE_TYPES["f32"], CACHE_TYPES["f16"], 26
MUST_COMPUTE = 16  # a tensor's flag, without which ggml passes over it


class Tensor(ctypes.Structure):
    """The start of `ggml_tensor`, as ggml.h has it. The first dimension is the innermost."""

    def inputs(self, count: int) -> list[Any]:
        """With None for those that its operation can do without."""
        return [source.contents if source else None for source in self.sources[:count]]

    def address(self, second: int, third: int, fourth: int) -> int:
        """Of a row, by its place in the other dimensions."""
        _, a, b, c = self.strides
        return int(self.data + second * a + third * b + fourth * c)


Tensor._fields_ = (
    ("type", c_int),
    ("buffer", c_void_p),
    ("shape", c_int64 * 4),
    ("strides", c_size_t * 4),
    ("operation", c_int),
    ("parameters", c_int * 16),
    ("flags", c_int),
    ("sources", POINTER(Tensor) * 10),
    ("viewed", c_void_p),
    ("offset", c_size_t),
    ("data", c_void_p),
)


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_T = POINTER(Tensor)
_open = function("ggml_init", c_void_p, _Arena)
_close = function("ggml_free", None, c_void_p)
_tensor_bytes = function("ggml_tensor_overhead", c_size_t)()
_graph_bytes = function("ggml_graph_overhead_custom", c_size_t, c_size_t, c_bool)
_new_graph = function("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
_expand = function("ggml_build_forward_expand", None, c_void_p, _T)
_new_allocator = function("ggml_gallocr_new", c_void_p, c_void_p)
_allocate = function("ggml_gallocr_alloc_graph", c_bool, c_void_p, c_void_p)
_free_allocator = function("ggml_gallocr_free", None, c_void_p)
_memory = function("ggml_backend_cpu_buffer_type", c_void_p)()
_processor = function("ggml_backend_cpu_init", c_void_p)()
_set_threads = function("ggml_backend_cpu_set_n_threads", None, c_void_p, c_int)
_compute = function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)
row_bytes = function("ggml_row_size", c_size_t, c_int, c_int64)
operation_name = function("ggml_op_name", c_char_p, c_int)
add_sinks = function("ggml_soft_max_add_sinks", None, _T, _T)


def _operation(name: str, *arguments: Any) -> Callable[..., Tensor]:
    call = function(f"ggml_{name}", _T, c_void_p, *arguments)
    return lambda graph, *given: call(graph.arena, *given).contents


class Graph:
    """Each of ggml's operations returns the tensor that will hold its result."""

    add = _operation("add", _T, _T)
    add_inplace = _operation("add_inplace", _T, _T)
    cast = _operation("cast", _T, c_int)
    cont = _operation("cont", _T)
    get_rows = _operation("get_rows", _T, _T)
    mul_mat = _operation("mul_mat", _T, _T)
    new_tensor_3d = _operation("new_tensor_3d", c_int, c_int64, c_int64, c_int64)
    out_prod = _operation("out_prod", _T, _T)
    permute = _operation("permute", _T, c_int, c_int, c_int, c_int)
    reshape_3d = _operation("reshape_3d", _T, c_int64, c_int64, c_int64)
    scale = _operation("scale", _T, c_float)
    soft_max_inplace = _operation("soft_max_inplace", _T)
    transpose = _operation("transpose", _T)

    def __init__(self, most_tensors: int) -> None:
        size = most_tensors * _tensor_bytes + _graph_bytes(most_tensors, False)
        self.arena = _open(_Arena(size, None, True))
        self._graph = _new_graph(self.arena, most_tensors, False)
        self._allocator = _new_allocator(_memory)
        self._is_allocated = False

    def __del__(self) -> None:
        _free_allocator(self._allocator)
        _close(self.arena)

    def given(
        self, kind: int, shape: Sequence[int], strides: Sequence[int] = (), at: int | None = None
    ) -> Tensor:
        """A tensor in memory that is not the graph's. Unless it has views, its `data` may move."""
        tensor = self.new_tensor_3d(kind, *shape, *[1] * (3 - len(shape)))
        tensor.data, tensor.strides[1 : 1 + len(strides)] = at, strides
        tensor.strides[3] = tensor.strides[2] * tensor.shape[2]
        return tensor

    def add_step(self, tensor: Tensor, into: Tensor | None = None) -> None:
        """Steps are computed in the order that they were added."""
        if into:
            tensor.data, tensor.strides = into.data, into.strides
        _expand(self._graph, tensor)

    def compute(self, threads: int) -> None:
        self._is_allocated = self._is_allocated or _allocate(self._allocator, self._graph)
        _set_threads(_processor, threads)
        if not self._is_allocated or _compute(_processor, self._graph) != 0:
            raise MemoryError
