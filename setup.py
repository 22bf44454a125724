"""What pyproject.toml cannot say: packages that are found, two that are mapped, and the stub."""

from setuptools import Extension, find_namespace_packages, setup

MAPPED = {"recsys.configs": "configs", "recsys.launch": "launch"}

# Optional: only a machine with CUDA wheels and no driver needs it (see recsys/stack.py).
NVML_STUB = Extension(
    "recsys._nvml_stub",
    sources=["recsys/nvml_stub.c"],
    extra_link_args=["-Wl,-soname,libnvidia-ml.so.1"],
    optional=True,
    py_limited_api=True,
)

setup(
    packages=[
        *find_namespace_packages(include=["recsys", "recsys.*"], exclude=["*.__pycache__"]),
        *MAPPED,
    ],
    package_dir=MAPPED,
    ext_modules=[NVML_STUB],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
