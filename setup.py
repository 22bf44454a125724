"""What pyproject.toml cannot say: packages that are found, plus two that are mapped."""

from setuptools import find_namespace_packages, setup

MAPPED = {"recsys.configs": "configs", "recsys.launch": "launch"}

setup(
    packages=[
        *find_namespace_packages(include=["recsys", "recsys.*"], exclude=["*.__pycache__"]),
        *MAPPED,
    ],
    package_dir=MAPPED,
)
