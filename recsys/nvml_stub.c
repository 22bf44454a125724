/* The CUDA build of FBGEMM links against the NVIDIA driver's libnvidia-ml.so.1, so it cannot be
 * loaded on a machine with no driver, though its CPU operators need none. recsys/stack.py loads
 * this in the library's place there. Every call answers NVML_ERROR_DRIVER_NOT_LOADED. */

#define NO_DRIVER(name) int name(void) { return 9; }

NO_DRIVER(nvmlInit_v2)
NO_DRIVER(nvmlDeviceGetCount_v2)
NO_DRIVER(nvmlDeviceGetHandleByIndex_v2)
NO_DRIVER(nvmlDeviceGetPciInfo_v3)
NO_DRIVER(nvmlDeviceGetNvLinkState)
NO_DRIVER(nvmlDeviceGetNvLinkRemotePciInfo_v2)
