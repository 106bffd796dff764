"""NVML's answers for made-up devices, to put in place of `pynvml`'s functions."""


def functions(names):
    return {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(names),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{'abcd'[handle] * 4}",
        "nvmlDeviceGetName": lambda handle: names[handle],
    }
