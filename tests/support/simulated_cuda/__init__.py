"""A simulated CUDA device, on which the unchanged engine runs at real sizes with no arithmetic.

Its tensors are meta tensors that say they are on cuda:0, and what is read back is constant. It sees
placement, waits, launches, Triton's compiles and the bytes that tensors hold. It cannot see values,
streams, races, fragmentation or the workspaces of libraries.

It replaces Triton's driver, and cannot use its interpreter, so it runs in a process of its own.
"""
