"""Plays one CUDA program in the current folder, through the driver's own library."""

import ctypes
import os
import sys
import time
from pathlib import Path

GIB = 1 << 30
SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin()
{
    .reg .u64 until, now;
    .reg .pred early;
    mov.u64 until, %globaltimer;
    add.u64 until, until, 60000000000;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, until;
    @early bra again;
    ret;
}
"""


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


driver = ctypes.CDLL("libcuda.so.1")


def call(name, *args):
    if code := getattr(driver, name)(*args):
        sys.exit(f"{name} failed with CUDA error {code}")


def tell(name, value):
    Path(name + ".new").write_text(str(value))
    os.rename(name + ".new", name)


def allocate(size):
    block = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(block), ctypes.c_size_t(size))
    call("cuMemsetD8_v2", block, 1, ctypes.c_size_t(size))
    call("cuCtxSynchronize")
    return block


def neighbour():
    """Keeps working, and answers each question with the memory that is in use."""
    block, free, total = allocate(1 << 20), ctypes.c_size_t(), ctypes.c_size_t()
    tell("ready", os.getpid())
    while True:
        if Path("question").exists():
            os.remove("question")
            call("cuMemsetD8_v2", block, 2, ctypes.c_size_t(1 << 20))
            call("cuCtxSynchronize")
            call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
            tell("answer", total.value - free.value)
        time.sleep(0.02)


def plain():
    allocate(GIB)


def forks():
    allocate(GIB)
    for _ in range(2):
        if os.fork() == 0:
            time.sleep(600)
            os._exit(0)


def exporter():
    handle = Handle()
    call("cuIpcGetMemHandle", ctypes.byref(handle), allocate(GIB))
    Path("../handle").write_bytes(bytes(handle))


def importer():
    lazy_peer_access = 1
    handle = Handle.from_buffer_copy(Path("../handle").read_bytes())
    call("cuIpcOpenMemHandle", ctypes.byref(ctypes.c_uint64()), handle, lazy_peer_access)


def spins():
    allocate(GIB)
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), SPIN)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    tell("ready", os.getpid())
    call("cuCtxSynchronize")


device, context = ctypes.c_int(), ctypes.c_void_p()
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
globals()[sys.argv[1]]()
tell("ready", os.getpid())
time.sleep(600)
