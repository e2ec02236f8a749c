"""A strict stand-in for ONNX Runtime's CUDA provider. The real CPU provider does the sums."""

import threading

import numpy as np

CUDA = "CUDAExecutionProvider"
DTYPES = {"tensor(uint8)": np.uint8, "tensor(int32)": np.int32, "tensor(float)": np.float32}


def run_on_device(cuda, session, addresses, batch):
    """Run a real session between the stand-in device's buffers."""
    arrays = {}
    for port in session.get_inputs() + session.get_outputs():
        shape, dtype = (batch, *port.shape[1:]), np.dtype(DTYPES[port.type])
        size = int(np.prod(shape)) * dtype.itemsize
        memory = cuda.span(addresses[port.name], size, "device memory")
        arrays[port.name] = np.ndarray(shape, dtype, memory)
    results = session.run(None, {port.name: arrays[port.name] for port in session.get_inputs()})
    for port, result in zip(session.get_outputs(), results, strict=True):
        arrays[port.name][...] = result
    cuda.clock += 1


class IOBinding:
    def __init__(self):
        self._addresses, self._batches, self._places = {}, set(), set()

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self._addresses[name] = buffer_ptr
        self._batches.add(shape[0])
        self._places.add((device_type, device_id))

    bind_output = bind_input


class InferenceSession:
    def __init__(self, state, session, options):
        if options.get("enable_cuda_graph") and not state.capturable:
            raise RuntimeError("This session cannot use the graph capture feature")
        self._state, self._session, self._options = state, session, options
        self._first_run = None
        state.options.append(options)
        state.cuda.cudaSetDevice(options["device_id"])  # as the provider does, for good

    def get_providers(self):
        return [CUDA]

    def run(self, output_names, input_feed):
        if not self._state.has_cudnn:
            raise RuntimeError("cuDNN is unavailable for CUDA Execution Provider")
        return self._session.run(output_names, input_feed)

    def end_profiling(self):
        return self._session.end_profiling()  # with no kernels, as from a build without CUPTI

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, iobinding):
        cuda, options, session = self._state.cuda, self._options, self._session
        (batch,), addresses = iobinding._batches, dict(iobinding._addresses)
        cuda.require(iobinding._places == {("cuda", options["device_id"])}, "bound elsewhere")
        cuda.require(session.get_inputs()[0].shape[0] == batch, "convolutions may plan again")
        cuda.require(cuda.capturing is None, "it cannot run inside a caller's capture")
        if options.get("enable_cuda_graph"):
            thread, bound = self._first_run = self._first_run or (threading.get_ident(), addresses)
            cuda.require(thread == threading.get_ident(), "each new thread captures a graph again")
            cuda.require(bound == addresses, "a graph's buffers moved")
        self._state.runs.append(batch)
        stream = options["user_compute_stream"]
        cuda.enqueue(stream, lambda: run_on_device(cuda, session, addresses, batch))
        cuda.cudaStreamSynchronize(stream)
