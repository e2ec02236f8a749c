"""The shipped resize kernel, compiled for the CPU, where one thread does every thread's work."""

import functools
import types


@functools.cache
def resize_on_cpu():
    """It takes arrays for the kernel's pointers, and raises if it reads or writes past one."""
    import numba

    from yolo_deploy.backends.gpu_resize import resize_kernel

    cuda = types.ModuleType("cuda")
    cuda.grid, cuda.gridsize = numba.njit(lambda axes: 0), numba.njit(lambda axes: 1)
    function = types.FunctionType(
        resize_kernel.__code__, resize_kernel.__globals__ | {"cuda": cuda}
    )
    return numba.njit(function, boundscheck=True)
