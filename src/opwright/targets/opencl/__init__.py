"""Any device with an OpenCL 1.2 driver: the loop IR as OpenCL C, through pyopencl."""
