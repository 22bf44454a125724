"""The presets: one YAML file a method. Installed as `recsys.configs`."""
