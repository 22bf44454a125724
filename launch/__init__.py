"""TorchX components and scheduler settings. Installed as `recsys.launch`."""
