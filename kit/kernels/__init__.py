"""The networks' costliest operations, made fast on a CPU. Skip this folder on a first reading.

Each module has one public function. It states the operation in plain torch, which is what a GPU
runs. On a CPU it hands over to oneDNN's matrix products and to numba loops that pass over memory
once, where torch would pass several times. tests/test_kernels.py holds the two ways equal.
"""
